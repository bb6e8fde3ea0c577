"""Learning something new in one region of the inputs, and nowhere else."""

import functools
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from kasam.checks import check_rows
from kasam.layers.sam import SAM
from kasam.models.frozen import frozen_copy
from kasam_ops.checks import check_tensor
from kasam_ops.grid import whole_number


class LocalCorrection(nn.Module):
    """A frozen copy of `model`, plus a trainable term that is zero away from the new inputs `x`.

    The term is a sum of `rank` products, each of one cubic spline for every input. The splines
    span the bounding box of `x` and fade to zero within three cells of it. A sum of splines
    changes wherever any one input is in range, but a product only where all are, so outside
    `support` the output stays exactly the old model's. The term starts at zero.

    Args:
        model: maps [..., features] to [..., outputs]. It may be a `LocalCorrection` itself.
        x: [..., features], the new inputs, or two opposite corners of their region.
        num_basis: each spline's number of bases; more give the region a sharper edge.
    """

    def __init__(self, model: nn.Module, x: Tensor, *, rank: int = 4, num_basis: int = 64) -> None:
        super().__init__()
        rank = whole_number("rank", rank, 1)
        corners = _bounding_box(x)
        self.model = frozen_copy(model)
        probe = x[:2].detach().clone()
        with torch.no_grad():
            sample = self.model(probe)
        check_tensor("the model's output", sample)
        if sample.shape[:-1] != probe.shape[:-1]:
            raise ValueError(
                "model must map [..., features] to [..., outputs], "
                f"but gave shape {tuple(sample.shape)} for {tuple(probe.shape)}"
            )
        self.factors = nn.ModuleList(
            Factor(
                x.shape[-1],
                rank,
                num_basis=whole_number("num_basis", num_basis, 4),
                grid_range=ends,
                extrapolation="fade",
                device=x.device,
                dtype=x.dtype,
            )
            for ends in corners.T.tolist()
        )
        self.head = nn.Linear(rank, sample.shape[-1], bias=False, device=x.device, dtype=x.dtype)
        nn.init.zeros_(self.head.weight)

    @property
    def support(self) -> tuple[Tensor, Tensor]:
        """Each input's lo and hi, outside which the term is zero."""
        ends = []
        for factor in self.factors:
            assert isinstance(factor, SAM) and isinstance(factor.grid_size, int)
            lo, hi = factor.grid_range
            reach = (hi - lo) * factor.spline_order / factor.grid_size
            ends.append(torch.cat([lo - reach, hi + reach]))
        lo, hi = torch.stack(ends, dim=1).to(self.head.weight.dtype)
        return lo, hi

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        y = self.model(x)
        columns = zip(self.factors, x.split(1, -1), strict=True)
        product = functools.reduce(torch.mul, [factor(column) for factor, column in columns])
        return y + self.head(product)


class Factor(SAM):
    """Starts near one, with a different slope for each product so that they can specialise."""

    def __init__(self, factors: int, rank: int, **keywords: Any) -> None:
        # A product's spread grows with its factors, and a wide one takes long to even out.
        self.steepest = 0.5 * min(1, math.sqrt(2 / factors))
        super().__init__(1, rank, **keywords)

    def _reset_weights(self) -> None:
        weight = self.spline_weight
        slopes = torch.empty_like(weight[:, :1]).uniform_(-self.steepest, self.steepest)
        line = torch.linspace(-1, 1, weight.shape[1], device=weight.device, dtype=weight.dtype)
        weight.copy_(1 + slopes * line.unsqueeze(1))


def _bounding_box(x: Tensor) -> Tensor:
    check_tensor("x", x)
    check_rows(x)
    lo, hi = x.detach().flatten(0, -2).aminmax(dim=0)
    if flat := (lo == hi).nonzero().flatten().tolist():
        raise ValueError(
            f"x is constant in features {flat}, so its region has no width there; "
            "pass two opposite corners of the region instead"
        )
    return torch.stack([lo, hi])
