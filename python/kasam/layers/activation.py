"""A learned activation function for each feature."""

import torch
from torch import Tensor, nn

from kasam.layers.base import BaseActivation, Device, SplineLayer, with_grid_size
from kasam.layers.initialization import ramp
from kasam_ops import contraction
from kasam_ops.grid import GridRange, make_spec, whole_number


class SplineActivation(SplineLayer):
    """y = spline(x) + base_weight * base_activation(x), one function for each index along `dim`.

    It starts as `base_activation`, or without one as the identity across the range. The keywords
    are `SplineLinear`'s.

    Attributes:
        spline_weight: [num_features, K].
        base_weight: [num_features].
    """

    basis_axis = -1

    def __init__(
        self,
        num_features: int,
        *,
        dim: int = -1,
        grid_size: int = 5,
        grid_range: GridRange = (-1.0, 1.0),
        spline_order: int = 3,
        extrapolation: str = "fade",
        base_activation: BaseActivation = nn.SiLU,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        features = whole_number("num_features", num_features, 1)
        if not hasattr(dim, "__index__"):
            raise TypeError(f"dim must be an integer, got {dim!r}")
        spec = with_grid_size(make_spec(spline_order, extrapolation, groups=features), grid_size)
        shapes = (features, spec.densities[0]), (features,)
        super().__init__(spec, features, grid_range, *shapes, base_activation, device, dtype)
        self.num_features, self.dim = features, int(dim)
        self.reset_parameters()

    def _reset_weights(self) -> None:
        if self.base_weight is not None:
            self.base_weight.fill_(1)
            self.spline_weight.zero_()
        else:
            lo, hi = self.grid.unsqueeze(-1)
            self.spline_weight.copy_((lo + hi) / 2 + (hi - lo) / 2 * ramp(self.spec).to(lo))

    def forward(self, x: Tensor) -> Tensor:
        weight, base, activated = self._operands(x)
        fused = base if activated is None else None
        y = contraction.activation(self.spec, self.grid, x, weight, fused, 0, self.dim)
        if activated is None or base is None:
            return y
        term = activated.movedim(self.dim, -1) * base
        return (y + term.movedim(-1, self.dim)).to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, dim={self.dim}, {self._grid_repr()}"
