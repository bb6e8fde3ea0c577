"""The "reference" back end: all K bases by the Cox-de Boor recursion, then one product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam_ops.local_basis import locate, range_ends, silu
from kasam_ops.spec import Call, Spec, compute_dtype

_PRODUCTS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def dense_basis(
    spec: Spec, bounds: Tensor | None, x: Tensor, num_basis: int, derivative: int
) -> Tensor:
    """Every basis at every value of x [..., C], along a new last axis."""
    x = x.to(compute_dtype(x.dtype))
    lo, hi = range_ends(spec, bounds, x)
    levels = [
        _level_basis(spec, level.cells, x, lo, hi, derivative) for level in spec.levels(num_basis)
    ]
    return torch.cat(levels, dim=-1) if len(levels) > 1 else levels[0]


def _level_basis(
    spec: Spec, cells: int, x: Tensor, lo: Tensor, hi: Tensor, derivative: int
) -> Tensor:
    order = spec.order
    position = locate(spec, cells, x, lo, hi)
    cell, offset = position.cell.to(x.dtype).unsqueeze(-1), position.offset.unsqueeze(-1)
    outside = position.outside.unsqueeze(-1)
    # In units of cells the knots are whole numbers, so x - knot loses nothing on a fine grid.
    knots = torch.arange(-order, cells + order + 1, dtype=x.dtype, device=x.device)
    past_knot = (cell - knots) + offset
    # The added zero carries NaN, and lets autograd go on past the polynomial's degree.
    degree_zero = (cell == knots[:-1]) + offset.sin() * 0

    def cox_de_boor(derivative: int) -> Tensor:
        bases = degree_zero if derivative <= order else degree_zero * 0
        for degree in range(1, order + 1):
            left, right = bases[..., :-1], bases[..., 1:]
            if degree > order - derivative:
                bases = left - right
            else:
                rising, falling = past_knot[..., : -degree - 1], -past_knot[..., degree + 1 :]
                bases = (rising * left + falling * right) / degree
        return bases

    bases = cox_de_boor(derivative)
    if spec.extrapolation == "periodic":
        wraps = -(-(cells + order) // cells)
        bases = F.pad(bases, (0, wraps * cells - cells - order))
        bases = bases.unflatten(-1, (wraps, cells)).sum(-2)
    elif spec.extrapolation == "linear" and derivative == 0:
        if order > 0:
            bases = bases + position.overshoot.unsqueeze(-1) * cox_de_boor(1)
    elif spec.extrapolation != "fade" and derivative > (spec.extrapolation == "linear"):
        bases = torch.where(outside, 0, bases)
    return bases * position.cells_per_unit.unsqueeze(-1) ** derivative if derivative else bases


def evaluate(
    call: Call,
    bounds: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """`Backend.forward`, returned; autograd gives its derivatives."""
    spec, dtype = call.spec, compute_dtype(x.dtype)
    values = x.movedim(1, -1).to(dtype)
    bases = dense_basis(spec, bounds, values, weight.shape[-2], call.derivative)
    weight = weight.to(dtype)
    if base is not None:
        bases = torch.cat([bases, silu(values, call.derivative).unsqueeze(-1)], dim=-1)
        weight = torch.cat([weight, base.to(dtype).movedim(0, -1).unsqueeze(-2)], dim=-2)
    if scale is not None:
        bases = bases * scale.movedim(1, -1).unsqueeze(-1)
    bases = bases.flatten(-2)
    weight = weight.movedim(-2, 1).flatten(0, 1).movedim(-1, 0)  # [O, I * K, *kernel]

    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        if spec.stride:
            pads = zip(spec.pad_before[::-1], spec.pad_after[::-1], strict=True)
            padded = F.pad(bases.movedim(-1, 1), [pad for pair in pads for pad in pair])
            convolve = _PRODUCTS[len(spec.stride)]
            weight = weight.clone(memory_format=torch.contiguous_format)
            y = convolve(
                padded.contiguous(), weight, None, spec.stride, 0, spec.dilation, spec.groups
            )
        else:
            grouped = bases.unflatten(1, (spec.groups, weight.shape[1]))
            weight = weight.unflatten(0, (spec.groups, weight.shape[0] // spec.groups))
            y = torch.einsum("ngk,gok->ngo", grouped, weight).flatten(1)
    if bias is not None:
        y = (y.movedim(1, -1) + bias).movedim(-1, 1)
    return y.to(call.dtype)
