"""Puts curves on another uniform grid. Shapes are those of `kasam_ops.per_feature`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kasam_ops import per_feature
from kasam_ops.spec import Spec

# A sample's pull on a coefficient falls by 0.43 a cell or faster, to 1e-9 over this many.
_SETTLING_CELLS = 24
# Up to here a feature's normal equations are a small dense matrix.
_MOST_DENSE_BASES = 512
_DAMPED_STEPS = 4
_MOST_ITERATIONS = 200
# How far the data may move a coefficient, in units of its curve's largest one. The end bases see
# only the tails of ordinary data, and the best fit moves theirs by up to about this much.
_WIDEST_SWING = 32

Correction = Callable[[float], Tensor]


def interpolate(
    curves: Callable[[Tensor], Tensor], order: int, cells: int, bounds: Tensor
) -> Tensor:
    """Coefficients of the splines that meet `curves`, [N, C] -> [N, C, R], at each basis's peak.

    On a uniform grid the samples are the coefficients convolved with one basis, so one division
    of spectra solves for all of them.
    """
    count = cells + order + 2 * _SETTLING_CELLS
    peaks = torch.arange(count).to(bounds) - _SETTLING_CELLS - (order - 1) / 2
    lo, hi = bounds
    samples = curves(lo + peaks.unsqueeze(1) * ((hi - lo) / cells))

    distances = torch.arange(-order, order + 1).to(bounds)
    one_basis = bounds.new_zeros(order + 1, 1, 1)
    one_basis[0] = 1
    places = (distances - (order - 1) / 2).unsqueeze(1)
    spec, cell = Spec(order, "fade", (order + 1,)), bounds.new_tensor([[0], [1]])
    heights = per_feature.evaluate(spec, cell, places, one_basis).flatten()
    angles = torch.arange(count // 2 + 1).to(bounds) * (2 * math.pi / count)
    response = torch.outer(angles, distances).cos() @ heights
    spectrum = torch.fft.rfft(samples, dim=0) / response.view(-1, 1, 1)
    return torch.fft.irfft(spectrum, count, dim=0)[_SETTLING_CELLS:-_SETTLING_CELLS]


def move_range(
    spec: Spec,
    old_bounds: Tensor,
    new_bounds: Tensor,
    x: Tensor,
    coefficients: Tensor,
    total: Callable[[Tensor], Tensor] = lambda sums: sums,
) -> Tensor:
    """Coefficients on `new_bounds` whose curves are the nearest to the old ones at x [N, C].

    Where x leaves them open, they follow the old curves. `total` adds up a tensor over all the
    processes that each hold a part of x. The tensors are on a device that has float64.
    """
    num_basis, features, curves = coefficients.shape
    samples = float(total(old_bounds.new_tensor([len(x)])))
    dampings = [max(10, samples / num_basis) * 10.0**power for power in range(-5, 1)]
    dense = num_basis <= _MOST_DENSE_BASES
    moved = coefficients.clone()
    if not curves:
        return moved
    for part in per_feature.chunks(features, num_basis * max(curves, num_basis * dense)):
        if torch.equal(old_bounds[:, part], new_bounds[:, part]):
            continue
        fit = _Fit(spec, old_bounds[:, part], new_bounds[:, part], x[:, part], total)
        old = coefficients[:, part].double().contiguous()
        guess, correction = fit.directly(old) if dense else fit.iteratively(old)
        # Where the data is thin, plain least squares buys a sliver of accuracy with huge swings
        # between the samples and past the range. Each curve takes the least damping that stops it.
        limit = _WIDEST_SWING * torch.maximum(old.abs().amax(0), guess.abs().amax(0))
        change = correction(dampings[0])
        for damping in dampings[1:]:
            wild = change.abs().amax(0) > limit
            if not wild.any():
                break
            change = torch.where(wild, correction(damping), change)
        moved[:, part] = guess + change
    return moved


class _Fit:
    """Damped least squares for a few features, on the fused kernels.

    Both solvers return a first guess, and a function from a damping to that guess's correction.
    """

    def __init__(
        self,
        spec: Spec,
        old_bounds: Tensor,
        new_bounds: Tensor,
        x: Tensor,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        self.spec, self.old_bounds, self.new_bounds = spec, old_bounds, new_bounds
        self.x, self.total = x, total
        self.num_basis = sum(spec.densities)

    def products(self, bounds: Tensor, coefficients: Tensor) -> Tensor:
        """Each new basis times each curve on `bounds`, summed over the samples."""
        sums = torch.zeros_like(coefficients)
        for rows in per_feature.chunks(len(self.x), coefficients[0].numel()):
            x = self.x[rows].double()
            values = per_feature.evaluate(self.spec, bounds, x, coefficients)
            sums += per_feature.project(self.spec, self.new_bounds, x, values)
        return self.total(sums)

    def first_guess(self, old: Tensor) -> Tensor:
        """Each density's own curves, moved without a look at the data."""
        moved = []
        for level in self.spec.levels(self.num_basis):
            alone = self.spec._replace(densities=(level.num_basis,))
            own = old.narrow(0, level.first_row, level.num_basis)
            curves = partial(per_feature.evaluate, alone, self.old_bounds, coefficients=own)
            moved.append(interpolate(curves, self.spec.order, level.cells, self.new_bounds))
        unmoved = (self.old_bounds == self.new_bounds).all(0).unsqueeze(1)
        return torch.where(unmoved, old, torch.cat(moved))

    def directly(self, old: Tensor) -> tuple[Tensor, Correction]:
        bases = per_feature.identity(old)
        # All but the choice of damping is linear, so with many curves the bases stand in for them.
        fitted = bases if old.shape[2] > self.num_basis else old

        def for_each_curve(solved: Tensor) -> Tensor:
            return (solved @ old.transpose(0, 1) if fitted is bases else solved).transpose(0, 1)

        gram = self.products(self.new_bounds, bases).transpose(0, 1)
        guess = self.first_guess(fitted).transpose(0, 1)
        residual = self.products(self.old_bounds, fitted).transpose(0, 1) - gram @ guess

        def correction(damping: float) -> Tensor:
            factor = torch.linalg.cholesky(gram + damping * bases[:, 0])
            change = torch.zeros_like(guess)
            for _ in range(_DAMPED_STEPS):
                change += torch.cholesky_solve(residual - gram @ change, factor)
            return for_each_curve(change)

        return for_each_curve(guess), correction

    def iteratively(self, old: Tensor) -> tuple[Tensor, Correction]:
        """Conjugate gradients, scaled by how much data each basis sees."""
        seen = self.products(self.new_bounds, old.new_ones(*old.shape[:2], 1))
        target, guess = self.products(self.old_bounds, old), self.first_guess(old).contiguous()
        first_residual = target - self.products(self.new_bounds, guess)

        def correction(damping: float) -> Tensor:
            scale, change = 1 / (seen + damping), torch.zeros_like(old)
            close_enough = 1e-14 * (scale * target.square()).sum(0)
            residual, direction = first_residual.clone(), scale * first_residual
            size = (residual * direction).sum(0)
            for _ in range(_MOST_ITERATIONS):
                active = size > close_enough
                if not active.any():
                    break
                image = self.products(self.new_bounds, direction).add_(direction, alpha=damping)
                step = torch.where(active, size / (direction * image).sum(0), 0)
                change.addcmul_(step, direction)
                residual.addcmul_(step, image, value=-1)
                scaled = scale * residual
                size, previous = (residual * scaled).sum(0), size
                direction = scaled.addcmul_(torch.where(active, size / previous, 0), direction)
            return change

        return guess, correction
