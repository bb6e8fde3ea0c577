"""B-splines on arbitrary knots, which other libraries' checkpoints hold."""

from functools import partial

import torch
from torch import Tensor

from kasam_ops import per_feature, refit


def basis(x: Tensor, knots: Tensor, order: int) -> Tensor:
    """All the bases on knots [C, T] at x [N, C], as [N, C, T - order - 1].

    A basis whose recursion would divide by zero, at repeated knots, is zero, as it is in pykan.
    """
    past = x.unsqueeze(-1) - knots
    bases = ((past[..., :-1] >= 0) & (past[..., 1:] < 0)).to(x.dtype)
    for degree in range(1, order + 1):
        spans = knots[:, degree:] - knots[:, :-degree]
        defined = (spans[:, :-1] > 0) & (spans[:, 1:] > 0)
        slopes = bases / spans
        rising = past[..., : -degree - 1] * slopes[..., :-1]
        bases = torch.where(defined, rising - past[..., degree + 1 :] * slopes[..., 1:], 0)
    return bases


def linear(x: Tensor, knots: Tensor, weight: Tensor) -> Tensor:
    """`spline_linear` on knots [I, T], for x [N, I] and weight [I, K, O]."""
    order, table = knots.shape[1] - weight.shape[1] - 1, weight.flatten(0, 1)
    rows = per_feature.chunks(len(x), knots.numel())
    return torch.cat([basis(x[each], knots, order).flatten(1) @ table for each in rows])


def unevenness(knots: Tensor) -> Tensor:
    """How far each feature's knots lie from even ones, at most."""
    steps = torch.linspace(0, 1, knots.shape[1], dtype=knots.dtype, device=knots.device)
    return (knots - torch.lerp(knots[:, :1], knots[:, -1:], steps)).abs().amax(1)


def as_even(knots: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The range and the weight of the same splines on even knots with the same ends."""
    order, (lo, hi) = knots.shape[1] - weight.shape[1] - 1, _support(knots)
    tail = (hi - lo) * order / (knots.shape[1] - 1)
    apart = knots[:, 0] < knots[:, -1]
    return torch.stack([lo + tail, hi - tail]), weight * apart.view(-1, 1, 1)


def to_uniform(
    knots: Tensor, weight: Tensor, cells: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The range and the weight of fading splines on `cells` even cells that follow these ones."""
    inputs, num_basis, outputs = weight.shape
    order, bounds = knots.shape[1] - num_basis - 1, _support(knots)
    uniform = weight.new_empty(inputs, cells + order, outputs, dtype=dtype)
    for part in per_feature.chunks(inputs, cells * max(knots.shape[1], outputs)):
        bases = partial(basis, knots=knots[part], order=order)
        moved = refit.interpolate(bases, order, cells, bounds[:, part])
        uniform[part] = moved.transpose(0, 1) @ weight[part]
    return bounds, uniform


def _support(knots: Tensor) -> Tensor:
    lo, hi = knots[:, 0], knots[:, -1]
    # Knots that all coincide carry no spline, so any range will do.
    room = torch.where(lo == hi, lo.abs().clamp(min=1), 0)
    return torch.stack([lo - room, hi + room])
