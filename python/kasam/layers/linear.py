"""The KAN layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.layers.base import BaseActivation, Device, SplineLayer, initialize_edges, with_grid_size
from kasam_ops import contraction
from kasam_ops.grid import GridRange, make_spec, whole_number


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

    bias: Tensor | None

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
        self.in_features, self.out_features = inputs, outputs
        self.register_parameter(
            "bias", nn.Parameter(self.spline_weight.new_empty(outputs)) if bias else None
        )
        self.reset_parameters()

    def _reset_weights(self) -> None:
        initialize_edges(self, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        fused, activated = self._split_base(x)
        y = contraction.linear(self.spec, self.grid, x, self.spline_weight, fused, self.bias)
        if activated is None or self.base_weight is None:
            return y
        return y + F.linear(activated, self.base_weight)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._grid_repr()}"
