"""The gather baselines: they look up the weights of the non-zero bases with stock operators."""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.bench.adapters import WithBaseTerm
from kasam.bench.closed_form import clamp_inclusive
from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam_ops.spec import Level, compute_dtype


def to_gather(model: nn.Module, spline: Callable[[SplineLayer], nn.Module]) -> nn.Module:
    """A copy of `model` in which `spline(layer)` computes the spline term of each linear layer."""
    if isinstance(model, SplineActivation):
        return GatheredActivation(model)
    if isinstance(model, SplineLayer):
        return WithBaseTerm(spline(model), model)
    model = copy.deepcopy(model)
    for name, child in model.named_children():
        setattr(model, name, to_gather(child, spline))
    return model


class Taps(nn.Module):
    """x [B, I] -> rows of the flattened weight and their factors, each [B, taps, I]."""

    def __init__(self, layer: SplineLayer) -> None:
        super().__init__()
        self.levels = [
            _LevelTaps(layer, each) for each in layer.spec.levels(sum(layer.spec.densities))
        ]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.levels) == 1:
            return self.levels[0](x)
        rows, factors = zip(*(level(x) for level in self.levels), strict=True)
        return torch.cat(rows, 1), torch.cat(factors, 1)


class _LevelTaps:
    def __init__(self, layer: SplineLayer, level: Level) -> None:
        inputs, self.num_basis, self.cells = layer.grid.shape[1], level.num_basis, level.cells
        self.extrapolation, self.order = layer.extrapolation, layer.spline_order
        device, dtype = layer.grid.device, compute_dtype(layer.spline_weight.dtype)
        self.lo, self.hi = layer.grid.to(dtype)
        self.per_cell = self.cells / (self.hi - self.lo)
        features = torch.arange(inputs, device=device, dtype=torch.int32)
        self.first_rows = features * sum(layer.spec.densities) + level.first_row
        # A bag has no order, so the features can lie last, where the arithmetic vectorises.
        self.steps = torch.arange(self.order + 1, device=device, dtype=torch.int32).unsqueeze(-1)
        polynomials = torch.tensor(_polynomials(self.order), dtype=dtype, device=device)
        self.coefficients = list(polynomials.unsqueeze(-1))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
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
        return rows + self.first_rows, factors.to(x.dtype)

    def _bases(self, offset: Tensor) -> Tensor:
        if self.order == 0:
            return offset * 0 + 1
        if self.extrapolation != "linear":
            return _horner(self.coefficients, offset)
        inside = clamp_inclusive(offset, offset.new_zeros(()), offset.new_ones(()))
        slopes = [power * each for power, each in enumerate(self.coefficients)][1:]
        return _horner(self.coefficients, inside) + (offset - inside) * _horner(slopes, inside)


class EmbeddingBag(nn.Module):
    """The spline term of a `SplineLinear` or a `SAM`, with the bases as per-sample weights."""

    def __init__(self, layer: SplineLayer, compiled: bool, sparse: bool) -> None:
        super().__init__()
        table = layer.spline_weight.detach().flatten(0, 1).clone()
        self.bag = nn.EmbeddingBag.from_pretrained(table, freeze=False, sparse=sparse)
        self.taps = Taps(layer)
        if compiled:
            self.taps.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        rows, factors = (each.flatten(1) for each in self.taps(x))
        table = self.bag.weight
        return F.embedding_bag(
            rows,
            table,
            mode="sum",
            sparse=self.bag.sparse,
            per_sample_weights=factors.to(table.dtype),
        )


class Indexed(nn.Module):
    """The same by indexing, which unlike `F.embedding_bag` has every derivative and transform."""

    def __init__(self, layer: SplineLayer) -> None:
        super().__init__()
        self.table = nn.Parameter(layer.spline_weight.detach().flatten(0, 1).clone())
        self.taps = Taps(layer)

    def forward(self, x: Tensor) -> Tensor:
        rows, factors = self.taps(x)
        return (self.table[rows] * factors.unsqueeze(-1)).sum((1, 2))


class GatheredActivation(Indexed):
    def __init__(self, layer: SplineActivation) -> None:
        super().__init__(layer)
        self.base_weight = copy.deepcopy(layer.base_weight)

    def forward(self, x: Tensor) -> Tensor:
        rows, factors = self.taps(x)
        y = (self.table[rows] * factors).sum(1)
        return y if self.base_weight is None else y + F.silu(x) * self.base_weight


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
