"""The KAN layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.layers.base import BaseActivation, Device, Shape, SplineLayer, with_grid_size
from kasam.layers.initialization import initialize_edges
from kasam_ops import contraction
from kasam_ops.grid import GridRange, make_spec, whole_number
from kasam_ops.torch_internals import quick_attribute


class SplineLinear(SplineLayer):
    """A learned spline on every edge: y = spline(x) + base_activation(x) @ base_weight.T + bias.

    Maps [..., in_features] to [..., out_features], as `nn.Linear` does.

    Args:
        grid_size: the number of cells across the range.
        grid_range: (lo, hi), as floats or as tensors with one value for each feature.
        spline_order: the degree, 0 to 5.
        extrapolation: "fade", "constant", "linear" or "periodic".
        base_activation: a module class or a callable; None for no base term. SiLU runs fused.
        sparse: give `spline_weight` a sparse gradient.

    Attributes:
        spline_weight: [in_features, K, out_features].
        base_weight: [out_features, in_features].
        bias: [out_features].
    """

    bias: Tensor | None = quick_attribute("parameters", "bias")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        grid_size: int = 5,
        grid_range: GridRange = (-1.0, 1.0),
        spline_order: int = 3,
        extrapolation: str = "fade",
        base_activation: BaseActivation = nn.SiLU,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inputs = whole_number("in_features", in_features, 0)
        outputs = whole_number("out_features", out_features, 0)
        spec = with_grid_size(make_spec(spline_order, extrapolation, sparse=sparse), grid_size)
        shapes = (inputs, spec.densities[0], outputs), (outputs, inputs)
        super().__init__(spec, inputs, grid_range, *shapes, base_activation, device, dtype)
        self.in_features, self.out_features = self._built_size = inputs, outputs
        self.register_parameter(
            "bias", nn.Parameter(self.spline_weight.new_empty(outputs)) if bias else None
        )
        self.reset_parameters()

    def _reset_weights(self) -> None:
        initialize_edges(self, self.bias)
        if self.built_size is not None:
            self.built_size = self.grid_layout.new_tensor(self._built_size)

    def forward(self, x: Tensor) -> Tensor:
        weight, base, activated = self._operands(x)
        if activated is None or base is None:
            return contraction.linear(self.spec, self.grid, x, weight, base, self.bias)
        y = contraction.linear(self.spec, self.grid, x, weight, None, self.bias)
        return y + F.linear(activated, base)

    def _shapes_to_load(self, saved: dict[str, Tensor], num_basis: int) -> dict[str, Shape]:
        shapes = super()._shapes_to_load(saved, num_basis)
        weight, built = saved.get("spline_weight"), saved.get("built_size")
        if weight is None or weight.dim() != 3:
            return shapes
        # Pruning removes units, so any checkpoint of a layer that was built at this size fits.
        inputs, _, outputs = weight.shape
        if ((inputs, outputs) if built is None else tuple(built.tolist())) != self._built_size:
            return shapes
        pruned = {
            "grid": (2, inputs),
            "spline_weight": (inputs, num_basis, outputs),
            "base_weight": (outputs, inputs),
            "bias": (outputs,),
        }
        return {name: pruned[name] for name in shapes}

    def _note_size(self, grid: Tensor) -> None:
        inputs, _, self.out_features = self.spline_weight.shape
        if inputs != self.in_features:
            self.in_features, self._initial_bounds = inputs, grid.tolist()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._grid_repr()}"
