"""Each value's window of order + 1 bases, as `spline_basis` returns it."""

import torch
from torch import Tensor

from kasam_ops import local_basis
from kasam_ops.backends import choice, dense
from kasam_ops.spec import Spec, compute_dtype


def window(
    spec: Spec, bounds: Tensor | None, x: Tensor, num_basis: int, derivative: int
) -> tuple[Tensor, Tensor]:
    """The first index and the values, for x [..., C]."""
    if x.dim() == 0:
        first, values = window(spec, bounds, x.unsqueeze(0), num_basis, derivative)
        return first[0], values[0]
    cells, taps = num_basis - spec.overhang, spec.order + 1
    precise = x.to(compute_dtype(x.dtype))
    position = local_basis.locate(spec, cells, precise, *local_basis.range_ends(spec, bounds, x))
    cell = position.cell.long()
    first = cell.clamp(0, cells - 1)
    steps = torch.arange(taps, device=x.device)
    if choice.name == "reference":
        # A periodic basis that wraps onto itself appears once, with its whole value.
        bases = dense.dense_basis(spec, bounds, x, num_basis, derivative)
        values = bases.gather(-1, (first.unsqueeze(-1) + steps) % num_basis) * (steps < num_basis)
        return first, values.to(x.dtype)
    values = local_basis.local_values(spec, position, derivative)
    if spec.extrapolation == "fade":
        # Beyond the range the window stays at the end of the grid while the bases slide out.
        source = (first - cell).unsqueeze(-1) + steps
        present = (source >= 0) & (source < taps)
        values = torch.where(present, values.gather(-1, source.clamp(0, taps - 1)), 0)
    return first, values.to(x.dtype)
