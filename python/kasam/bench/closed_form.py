"""Every basis at every value in one elementwise formula: the best that stock operators do."""

import math

import torch
from torch import Tensor

from kasam.layers.base import SplineLayer
from kasam_ops import reference
from kasam_ops.spec import compute_dtype


class ClosedFormBasis:
    """A layer's bases: x [..., C] -> [..., C, K] if `axis` is -1, or [..., K, C] if it is -2.

    A periodic spline is unrolled to more bases than it has weights, and `rows` then gives the
    weight of each.
    """

    def __init__(self, layer: SplineLayer, axis: int) -> None:
        spec, device = layer.spec, layer.grid.device
        self.order, self.extrapolation, self.axis = spec.order, spec.extrapolation, axis
        self.dtype = compute_dtype(layer.spline_weight.dtype)
        self.lo, self.hi = layer.grid.to(self.dtype)
        self.per_width = (1 / (layer.grid[1] - layer.grid[0])).to(self.dtype)

        def along_the_axis(values: list[float]) -> Tensor:
            column = torch.tensor(values, dtype=self.dtype, device=device)
            return column if axis == -1 else column.unsqueeze(-1)

        levels = spec.levels(sum(spec.densities))
        bases = [(level, k) for level in levels for k in range(level.cells + spec.order)]
        self.centres = along_the_axis([k - (spec.order - 1) / 2 for _, k in bases])
        # One density broadcasts, so that each value is scaled once and not once for every basis.
        cells = [level.cells for level, _ in bases]
        self.cells = along_the_axis([*cells[: 1 if len(levels) == 1 else None]])
        self.rows = None
        if self.extrapolation == "periodic":
            rows = [level.first_row + k % level.num_basis for level, k in bases]
            self.rows = torch.tensor(rows, device=device)
        if self.extrapolation == "linear":
            slopes = torch.cat([_end_slopes(level.num_basis, spec.order) for level in levels], 1)
            self.slopes = [along_the_axis(end.tolist()) for end in slopes]

    def __call__(self, x: Tensor) -> Tensor:
        x = inside = x.to(self.dtype)
        if self.extrapolation in ("constant", "linear"):
            inside = clamp_inclusive(x, self.lo, self.hi)
        share = ((inside - self.lo) * self.per_width).unsqueeze(self.axis)
        if self.extrapolation == "periodic":
            share = share - share.detach().floor()
        position = share * self.cells
        offset = position - self.centres
        if self.order >= 3:
            bases = _smooth_bspline(offset, self.order)
        else:
            cell = position.detach().floor()
            in_last_cell = (cell == self.cells) & (inside <= self.hi).unsqueeze(self.axis)
            middle = torch.where(in_last_cell, cell - 0.5, cell + 0.5)
            bases = _kinked_bspline(offset, middle - self.centres, self.order)
        if self.extrapolation == "linear":
            beyond = ((x - inside) * self.per_width).unsqueeze(self.axis)
            bases = bases + beyond * torch.where(beyond < 0, self.slopes[0], self.slopes[1])
        return bases


def clamp_inclusive(x: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """`x.clamp`, but with the whole gradient at both ends on every torch release."""
    clamped = x.detach().clamp(lo, hi)
    return torch.where(clamped == x, x, clamped)


def _end_slopes(num_basis: int, order: int) -> Tensor:
    ends = torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")
    return reference.dense_basis(
        ends, num_basis, grid_range=(0, 1), spline_order=order, extrapolation="linear", derivative=1
    )


def _truncated_powers(order: int) -> list[tuple[float, float]]:
    """(reach, factor) pairs: the B-spline is the sum of factor * max(reach - |offset|, 0)^order."""
    return [
        ((order + 1) / 2 - j, (-1) ** j * math.comb(order + 1, j) / math.factorial(order))
        for j in range(order // 2 + 1)
    ]


def _smooth_bspline(offset: Tensor, order: int) -> Tensor:
    # `abs` would give a second derivative of zero at the centre.
    inward = offset * torch.copysign(offset.new_ones(()), -offset.detach())
    (reach, factor), *inner = _truncated_powers(order)
    total = (inward + reach).relu() ** order * factor
    for reach, factor in inner:
        total = total.add((inward + reach).relu() ** order, alpha=factor)
    return total


def _kinked_bspline(offset: Tensor, middle: Tensor, order: int) -> Tensor:
    """Low orders have kinks, so the `middle` of a value's cell chooses the piece."""
    inward, distance = torch.where(middle < 0, offset, -offset), middle.abs()
    first, *rest = (
        torch.where(distance >= reach, 0, (inward + reach) ** order * factor)
        for reach, factor in _truncated_powers(order)
    )
    return sum(rest, first)
