"""The non-zero bases of each value, in differentiable stock operators.

`csrc/basis.h` is the same arithmetic for native code.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kasam_ops.grid import bounds_dtype
from kasam_ops.spec import Level, Spec

# exp(-x) underflows float64 here, so SiLU is exactly 0 or x beyond it.
_SILU_SATURATES = 750.0


class Position(NamedTuple):
    """Where values lie on a grid, after extrapolation has moved them into reach of it."""

    cell: Tensor  # a whole number, as a float; outside [0, cells) only when fading
    offset: Tensor  # within the cell, from 0 to 1; NaN for NaN
    overshoot: Tensor  # in cells beyond the range; zero unless extrapolation is linear
    outside: Tensor
    cells_per_unit: Tensor


def range_ends(spec: Spec, bounds: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """lo and hi in the widest dtype, to broadcast against an x with its features last."""
    dtype = bounds_dtype(x.device)
    if bounds is None:
        return x.new_full((), spec.lo, dtype=dtype), x.new_full((), spec.hi, dtype=dtype)
    return bounds[0].to(dtype), bounds[1].to(dtype)


def locate(spec: Spec, cells: int, x: Tensor, lo: Tensor, hi: Tensor) -> Position:
    """Locates x, a float32 or float64 tensor, in the dtype of `lo` so that no cell is missed."""
    # `cells / tensor` multiplies by a reciprocal, which puts some knots in the cell to their left.
    cells_per_unit = torch.div(cells, hi - lo)
    distance = x.to(lo.dtype) - lo
    # The ends are rounded as x is, so that an x typed as `hi` is inside.
    below, above = x < lo.to(x.dtype), x > hi.to(x.dtype)
    if spec.extrapolation == "periodic":
        distance = torch.remainder(distance, hi - lo)
        below = above = torch.zeros_like(below)
    outside = below | above
    position = distance * cells_per_unit

    fixed = position.detach()
    if spec.extrapolation == "fade":
        reach = spec.order + 1
        # One clamp: ONNX's optimiser breaks a graph that clamps one tensor several times.
        under, over = below.to(fixed.dtype), above.to(fixed.dtype)
        least, most = over * cells - under * reach, (1 - under) * cells + over * (reach - 1)
        nearest = fixed.clamp(least, most)
        moving = (fixed >= -reach) & (fixed < cells + reach - 1) | ~outside
        cell = torch.where(above, nearest.floor(), nearest.floor().clamp(max=cells - 1))
        cell = torch.where(below, cell.clamp(max=-1), cell)
    else:
        nearest = fixed.clamp(0, cells)
        moving = ~outside
        cell = nearest.floor().clamp(max=cells - 1)
    cell = torch.where(fixed.isnan(), 0, cell)
    # Adds zero, but carries the derivative wherever the spline follows x.
    offset = nearest - cell + torch.where(moving, position - fixed, 0)
    overshoot = torch.zeros_like(x)
    if spec.extrapolation == "linear":
        overshoot = torch.where(outside, position - nearest, 0).to(x.dtype)
    return Position(cell, offset.to(x.dtype), overshoot, outside, cells_per_unit.to(x.dtype))


def local_values(spec: Spec, position: Position, derivative: int) -> Tensor:
    """The order + 1 bases that start at the cell, or their derivatives, along a new last axis."""
    order, offset = spec.order, position.offset
    degree = order - derivative
    if degree < 0:
        return torch.stack([offset * 0] * (order + 1), dim=-1)
    seed = offset * 0 + position.cells_per_unit**derivative / math.factorial(degree)
    flat_from = {"constant": 1, "linear": 2}.get(spec.extrapolation)
    if flat_from is not None and derivative >= flat_from:
        seed = torch.where(position.outside, 0, seed)

    values = [seed]
    for step in range(1, order + 1):
        if step > degree:
            rising, falling = values, [-value for value in values]
        else:
            # Moving the last step's argument extends the polynomial along its tangent.
            tangent = step == order and spec.extrapolation == "linear"
            t = offset + order * position.overshoot if tangent else offset
            rising = [(t + (step - 1 - j)) * value for j, value in enumerate(values)]
            falling = [((j + 1) - t) * value for j, value in enumerate(values)]
        middle = [up + down for up, down in zip(rising[:-1], falling[1:], strict=True)]
        values = [falling[0], *middle, rising[-1]]
    return torch.stack(values, dim=-1)


def taps(
    spec: Spec, level: Level, derivative: int, x: Tensor, lo: Tensor, hi: Tensor
) -> tuple[Tensor, Tensor]:
    """Each value's order + 1 rows of the weight, and their factors, along a new last axis."""
    position = locate(spec, level.cells, x, lo, hi)
    values = local_values(spec, position, derivative)
    rows = position.cell.long().unsqueeze(-1) + torch.arange(spec.order + 1, device=x.device)
    if spec.extrapolation == "periodic":
        rows = rows % level.num_basis
    elif spec.extrapolation == "fade":
        values = torch.where((rows >= 0) & (rows < level.num_basis), values, 0)
        rows = rows.clamp(0, level.num_basis - 1)
    return rows + level.first_row, values


def silu(x: Tensor, derivative: int) -> Tensor:
    """A derivative of SiLU, with its limits at the infinities."""
    # silu(x) = x + silu(-x), and the negative side has no cancellation.
    positive = x > 0
    mirrored = torch.where(positive, -x, x).clamp(min=-_SILU_SATURATES)
    sigmoid = torch.sigmoid(mirrored)
    slope, intercept = silu_polynomials(derivative)
    value = torch.zeros_like(x)
    for power in reversed(range(derivative + 1)):
        value = (value + mirrored * slope[power] + intercept[power]) * sigmoid
    linear_part = x if derivative == 0 else float(derivative == 1)
    return torch.where(positive, linear_part + (-1) ** derivative * value, value)


def silu_polynomials(derivative: int) -> tuple[list[float], list[float]]:
    """Coefficients with silu^(d)(x) = sum_n (slope[n] x + intercept[n]) sigmoid(x)^(n + 1)."""
    slope, previous = [1.0], [0.0]
    for _ in range(derivative):
        previous = [*slope, 0.0]
        slope = [(n + 1) * previous[n] - n * previous[n - 1] for n in range(len(previous))]
    return slope, [derivative * each for each in previous]
