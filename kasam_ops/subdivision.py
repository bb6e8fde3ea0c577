"""Exact refinement: a uniform B-spline is a fixed sum of narrower copies of itself."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kasam_ops.spec import MAX_BASIS, Level, Spec, compute_dtype


class Subdivision(NamedTuple):
    """How the grids of `spec` become `factor` times as dense."""

    spec: Spec
    factor: int

    @property
    def _levels(self) -> list[Level]:
        return self.spec.levels(sum(self.spec.densities))

    def _extra_cells(self, level: Level) -> int:
        """How many fine cells the level gains beyond each end of the range.

        A fading spline reaches `order` cells past its range, so with narrower cells the range must
        grow to cover the same tails. Densities share the range, so it grows by a length that is a
        whole number of fine cells for them all, and enough for the coarsest.
        """
        if self.spec.extrapolation != "fade":
            return 0
        cells = [each.cells for each in self._levels]
        common = math.gcd(*cells)
        steps = -(-self.spec.order * (self.factor - 1) * common // min(cells))
        return steps * level.cells // common

    def densities(self) -> tuple[int, ...]:
        """Each level's number of bases afterwards."""
        densities = tuple(
            level.cells * self.factor + 2 * self._extra_cells(level) + self.spec.overhang
            for level in self._levels
        )
        if max(densities) > MAX_BASIS:
            raise ValueError(
                f"factor {self.factor} would need {max(densities)} bases; the limit is {MAX_BASIS}"
            )
        return densities

    def bounds(self, bounds: Tensor) -> Tensor:
        """Each feature's lo and hi afterwards."""
        level, (lo, hi) = self._levels[0], bounds
        growth = (hi - lo) * self._extra_cells(level) / (level.cells * self.factor)
        return torch.stack([lo - growth, hi + growth])

    def coefficients(self, weight: Tensor, axis: int) -> Tensor:
        """The same splines on the fine grids, for a weight with its bases along `axis`."""
        densities, shape = self.densities(), list(weight.shape)
        shape[axis] = sum(densities)
        fine = weight.new_zeros(shape, dtype=compute_dtype(weight.dtype))
        parts = fine.split(list(densities), axis)
        for level, part in zip(self._levels, parts, strict=True):
            coarse = weight.narrow(axis, level.first_row, level.num_basis).to(fine.dtype)
            self._subdivide(level, coarse.movedim(axis, -1), part.movedim(axis, -1))
        return fine.to(weight.dtype)

    def _subdivide(self, level: Level, coarse: Tensor, fine: Tensor) -> None:
        """Adds share r of coarse basis k to fine basis k * factor + r + shift, on the last axis."""
        order, factor = self.spec.order, self.factor
        shares = np.ones(factor)
        for _ in range(order):
            sums = np.cumsum(np.pad(shares, (0, factor - 1)))
            shares = (sums - np.pad(sums, (factor, 0))[:-factor]) / factor
        shift = self._extra_cells(level) - order * (factor - 1)
        size = fine.shape[-1]
        # A periodic basis wraps; any other loses the shares that lie wholly outside the range.
        wraps = range(0, order * factor + size, size) if self.spec.overhang < order else (0,)
        for offset, share in enumerate(shares.tolist(), shift):
            for start in (offset + wrap for wrap in wraps):
                first = max(0, -(start // factor))
                last = min(level.num_basis, -((start - size) // factor))
                if first < last:
                    rows = fine[..., start + first * factor :: factor][..., : last - first]
                    rows.add_(coarse[..., first:last], alpha=share)
