"""The dense baseline: any model of spline layers, on the closed-form basis and stock products."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.bench.closed_form import ClosedFormBasis
from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.layers.conv import SplineConv
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM

Model = TypeVar("Model", bound=nn.Module)
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def to_dense(model: Model) -> Model:
    """A copy of `model` whose spline layers build all K bases and multiply them densely.

    It has the same attributes, `state_dict` and values, takes two derivatives or more, and
    compiles without a graph break. Its gradients are dense even where a layer asks for sparse.
    """
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, SplineLayer) and not isinstance(layer, _Dense):
            original: type = type(layer)
            layer.__class__ = _dense_class(original)
            assert isinstance(layer, _Dense)
            layer.prepare()
    return model


class _Dense(SplineLayer):
    def basis_position(self) -> int:
        """The longer of the features and the bases goes last, where the compiler vectorises."""
        features, bases = self.grid.shape[1], sum(self.spec.densities)
        return -1 if bases >= features or self.spec.groups > 1 else -2

    def prepare(self) -> None:
        """Derives the basis's constants from the grid."""
        self.basis = ClosedFormBasis(self, self.basis_position())

    def unrolled_weight(self) -> Tensor:
        rows = self.basis.rows
        weight = self.spline_weight
        return weight if rows is None else weight.index_select(self.basis_axis, rows)

    def activate(self, x: Tensor) -> Tensor:
        activation = self.base_activation
        assert activation is not None
        return activation(x.clone() if getattr(activation, "inplace", False) else x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.prepare()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.prepare()


class _DenseMatmul(_Dense):
    def prepare(self) -> None:
        super().prepare()
        if self.basis.axis == -2 and isinstance(weight := self.spline_weight, nn.Parameter):
            # The same shape, but stored in the product's order, so that no step copies it.
            weight.data = weight.data.transpose(0, 1).contiguous().transpose(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.unrolled_weight()
        if self.basis.axis == -2:
            weight = weight.transpose(0, 1)
        y = self.basis(x).to(weight.dtype).flatten(-2) @ weight.flatten(0, 1)
        bias = getattr(self, "bias", None)
        if self.base_weight is not None:
            return y + F.linear(self.activate(x), self.base_weight, bias)
        return y if bias is None else y + bias


class DenseSplineLinear(_DenseMatmul, SplineLinear):
    """`SplineLinear` as a matmul."""


class DenseSAM(_DenseMatmul, SAM):
    """`SAM` as a matmul, with every density in one pass."""


class DenseSplineActivation(_Dense, SplineActivation):
    """`SplineActivation` as a product and a sum over the bases."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(self.dim, -1)
        y = (self.basis(x) * self.unrolled_weight()).sum(-1)
        if self.base_weight is not None:
            y = y + self.activate(x) * self.base_weight
        return y.to(x.dtype).movedim(-1, self.dim)


class DenseSplineConv(_Dense, SplineConv):
    """`SplineConv` as one channels-last convolution, with the base term as one more basis."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == self.axes + 1:
            return DenseSplineConv.forward(self, x.unsqueeze(0)).squeeze(0)
        padding, axis = self.padding, self.basis.axis
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self._pads, self.padding_mode), (0,) * self.axes
        weight = self.unrolled_weight().movedim(-1, 0).movedim(1, -2)  # [O, *kernel, I, K]
        bases = self.basis(x.movedim(1, -1)).to(weight.dtype)
        if self.base_weight is not None:
            bases = torch.cat([bases, self.activate(x).movedim(1, -1).unsqueeze(axis)], axis)
            weight = torch.cat([weight, self.base_weight.movedim(1, -1).unsqueeze(-1)], -1)
        weight = weight.movedim(-1, axis)
        bases, weight = (each.flatten(-2).contiguous().movedim(-1, 1) for each in (bases, weight))
        geometry = (self.stride, padding, self.dilation, self.groups)
        return _CONVOLUTIONS[self.axes](bases, weight, self.bias, *geometry)


_DENSE_CLASSES: dict[type, type[_Dense]] = {
    SplineLinear: DenseSplineLinear,
    SAM: DenseSAM,
    SplineActivation: DenseSplineActivation,
    SplineConv: DenseSplineConv,
}


@functools.cache
def _dense_class(original: type) -> type[_Dense]:
    for layer, dense in _DENSE_CLASSES.items():
        if original is layer:
            return dense
        if issubclass(original, layer):
            # A subclass keeps its own methods, and its `super().forward` reaches the dense one.
            return type(f"Dense{original.__name__}", (original, dense), {})
    raise TypeError(f"to_dense has no dense form of {original.__name__}")
