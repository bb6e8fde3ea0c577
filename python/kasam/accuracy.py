"""Compares a back end's values and gradients with the float64 reference's."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.layers.conv import SplineConv1d, SplineConv2d, SplineConv3d
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam_ops import use_backend

TOLERANCE = {
    torch.float64: 1e-10,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


@dataclasses.dataclass(frozen=True)
class Check:
    """A layer, and the shape of a normally distributed x that is partly outside its range."""

    name: str
    layer: Callable[[], SplineLayer]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    second_order: bool = False
    crowded: bool = False

    @property
    def tolerance(self) -> float:
        return TOLERANCE[self.dtype]

    def expected(self) -> list[Tensor]:
        return self._results("reference", torch.device("cpu"), torch.float64)

    def error(self, backend: str, device: torch.device, expected: list[Tensor]) -> float:
        """The worst relative error among y and the gradients; NaN if any of them has a NaN."""
        pairs = zip(self._results(backend, device, self.dtype), expected, strict=True)
        return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())

    def _results(self, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator).to(self.dtype).to(device, dtype)

        layer = self.layer().to(device, dtype)
        for parameter in layer.parameters():
            parameter.detach().copy_(draw(parameter.shape))
        x = draw(self.shape)
        if self.crowded:
            x = torch.where(x < 1, 0, x)
        leaves = [x.requires_grad_(), *layer.parameters()]
        with use_backend(backend):
            y = layer(x)
        gradients = torch.autograd.grad(y, leaves, draw(y.shape), create_graph=self.second_order)
        if not self.second_order:
            return [y, *gradients]
        second = torch.autograd.grad(gradients[0], leaves, draw(x.shape), materialize_grads=True)
        return [y, *gradients, *second]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest expected value."""
    if actual.shape != expected.shape:
        raise ValueError(f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}")
    if expected.numel() == 0:
        return 0.0
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def _per_feature_ranges() -> SplineLayer:
    return SplineLinear(7, 19, grid_range=(-torch.arange(1, 8) / 4, torch.arange(7, 0, -1) / 4))


def _with_grid(order: int, extrapolation: str) -> Check:
    layer = partial(SplineLinear, 7, 19, spline_order=order, extrapolation=extrapolation)
    return Check(f"order {order}, {extrapolation}", layer, (45, 7))


_WIDE = Check("wide", partial(SplineLinear, 37, 83), (131, 37))
_NARROW = Check("one output", partial(SplineLinear, 33, 1, grid_size=29), (1031, 33))
CHECKS = (
    *(dataclasses.replace(_WIDE, dtype=dtype) for dtype in TOLERANCE),
    _NARROW,
    dataclasses.replace(_NARROW, dtype=torch.bfloat16),
    Check("one row", partial(SplineLinear, 19, 3), (1, 19)),
    Check("256 cells", partial(SplineLinear, 9, 35, grid_size=256), (131, 9)),
    Check("crowded inputs", partial(SplineLinear, 19, 35), (517, 19), crowded=True),
    Check("second derivatives", partial(SplineLinear, 7, 19), (45, 7), second_order=True),
    Check("per-feature ranges", _per_feature_ranges, (45, 7)),
    _with_grid(0, "fade"),
    _with_grid(1, "constant"),
    _with_grid(2, "linear"),
    _with_grid(5, "periodic"),
    Check("several densities", partial(SAM, 3, 2, num_basis=(4, 8, 16, 32)), (101, 3)),
    Check("activation", partial(SplineActivation, 19), (45, 19)),
    Check("1-d convolution", partial(SplineConv1d, 4, 6, 3, dilation=2, groups=2), (3, 4, 21)),
    Check("2-d convolution", partial(SplineConv2d, 3, 17, 3, 2, 1), (2, 3, 9, 11)),
    Check("3-d convolution", partial(SplineConv3d, 2, 3, 2, 1, 1), (1, 2, 3, 4, 5)),
)
