"""The spline additive model of the KASAM paper."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kasam.layers.base import Device, SplineLayer
from kasam_ops import contraction
from kasam_ops.grid import GridRange, make_spec, whole_number


class SAM(SplineLayer):
    """Each output is a sum of one spline for each input. It starts at zero, and has no bias.

    Args:
        num_basis: the number of bases, or several densities whose splines are summed.

    The other keywords are `SplineLinear`'s.

    Attributes:
        spline_weight: [in_features, K, out_features], with the densities end to end along K.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        num_basis: int | Sequence[int] = 32,
        grid_range: GridRange = (0.0, 1.0),
        spline_order: int = 3,
        extrapolation: str = "constant",
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inputs = whole_number("in_features", in_features, 0)
        outputs = whole_number("out_features", out_features, 0)
        spec = make_spec(spline_order, extrapolation, densities=num_basis, sparse=sparse)
        if not spec.densities:
            raise ValueError(f"num_basis must hold at least one density, got {num_basis!r}")
        shape = (inputs, sum(spec.densities), outputs)
        super().__init__(spec, inputs, grid_range, shape, (), None, device, dtype)
        self.in_features, self.out_features = inputs, outputs
        self.reset_parameters()

    def _reset_weights(self) -> None:
        self.spline_weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.spline_weight if self._buffers["edge_mask"] is None else self._operands(x)[0]
        return contraction.linear(self.spec, self.grid, x, weight)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {self._grid_repr('num_basis')}"
