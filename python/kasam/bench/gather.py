"""The gather baseline: `F.embedding_bag`, with the non-zero bases as per-sample weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.bench.closed_form import clamp_inclusive
from kasam.layers.base import SplineLayer
from kasam_ops.spec import compute_dtype


class Taps(nn.Module):
    """x [B, I] -> rows of the flattened weight and their factors, each [B, (order + 1) * I]."""

    def __init__(self, layer: SplineLayer) -> None:
        super().__init__()
        inputs, self.num_basis, _ = layer.spline_weight.shape
        self.extrapolation, self.order = layer.extrapolation, layer.spline_order
        self.cells = self.num_basis - layer.spec.overhang
        device, dtype = layer.grid.device, compute_dtype(layer.spline_weight.dtype)
        self.lo, self.hi = layer.grid.to(dtype)
        self.per_cell = self.cells / (self.hi - self.lo)
        self.first_rows = torch.arange(inputs, device=device, dtype=torch.int32) * self.num_basis
        # A bag has no order, so the features can lie last, where the arithmetic vectorises.
        self.steps = torch.arange(self.order + 1, device=device, dtype=torch.int32).unsqueeze(-1)
        polynomials = torch.tensor(_polynomials(self.order), dtype=dtype, device=device)
        self.coefficients = list(polynomials.unsqueeze(-1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        precise = x.to(self.lo.dtype).unsqueeze(1)
        if self.extrapolation == "constant":
            precise = clamp_inclusive(precise, self.lo, self.hi)
        position = (precise - self.lo) * self.per_cell
        cell = position.detach().floor()
        if self.extrapolation == "fade":
            cell = torch.where(precise <= self.hi, cell.clamp(max=self.cells - 1), cell)
        elif self.extrapolation != "periodic":
            cell = cell.clamp(0, self.cells - 1)
        factors = self._bases(position - cell)
        rows = cell.int() + self.steps
        if self.extrapolation == "periodic":
            rows = rows % self.num_basis
        elif self.extrapolation == "fade":
            on_the_grid = rows.clamp(0, self.num_basis - 1)
            rows, factors = on_the_grid, torch.where(on_the_grid == rows, factors, 0)
        return (rows + self.first_rows).flatten(1), factors.to(x.dtype).flatten(1)

    def _bases(self, offset: Tensor) -> Tensor:
        if self.order == 0:
            return offset * 0 + 1
        if self.extrapolation != "linear":
            return _horner(self.coefficients, offset)
        inside = clamp_inclusive(offset, offset.new_zeros(()), offset.new_ones(()))
        slopes = [power * each for power, each in enumerate(self.coefficients)][1:]
        return _horner(self.coefficients, inside) + (offset - inside) * _horner(slopes, inside)


class EmbeddingBag(nn.Module):
    """The spline term of a `SplineLinear` or a one-density `SAM`, for x [B, I]."""

    def __init__(self, layer: SplineLayer, compiled: bool) -> None:
        super().__init__()
        self.table = nn.Parameter(layer.spline_weight.detach().flatten(0, 1).clone())
        self.taps = Taps(layer)
        if compiled:
            self.taps.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        rows, factors = self.taps(x)
        return F.embedding_bag(rows, self.table, mode="sum", per_sample_weights=factors)


def _horner(coefficients: list[Tensor], offset: Tensor) -> Tensor:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = torch.addcmul(coefficient, total, offset)
    return total


def _polynomials(order: int) -> list[list[float]]:
    """[power][tap]: each of a cell's bases as a polynomial in the offset within the cell."""
    return [
        [
            math.comb(order, power)
            / math.factorial(order)
            * sum(
                (-1) ** m * math.comb(order + 1, m) * (order - tap - m) ** (order - power)
                for m in range(order - tap + 1)
            )
            for tap in range(order + 1)
        ]
        for power in range(order + 1)
    ]
