"""Ranges that fit the data."""

import functools
import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.models.kasam import KASAM
from kasam.tools.layers import as_weight, coefficients_by_feature, label, tied_layers
from kasam.tools.probe import Probe
from kasam.tools.ranks import Ranks
from kasam_ops import refit
from kasam_ops.grid import bounds_dtype, check_bounds
from kasam_ops.spec import compute_dtype

# Values that differ by no more than this many roundings count as one constant.
_ROUNDINGS = 16
_MOST_WIDENINGS = 8


@torch.inference_mode(False)
@torch.no_grad()
def fit_range(
    module: nn.Module, x: Any, *args: Any, margin: float = 0.0, sync: bool = True, **kwargs: Any
) -> None:
    """Sets each feature's range to span what `module(x, *args, **kwargs)` sends it.

    The coefficients are refitted so that each edge keeps its values on that data as closely as
    the grid allows. A constant feature keeps its width, centred on the value. A periodic layer,
    whose range is its period, a KASAM's outer layer, whose range is the sigmoid's, and a layer
    that gets no data stay as they are.

    Args:
        margin: how much to add at each end, as a share of the data's span.
        sync: in a process group, pool the data of all ranks, which must all make this call.
    """
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin must be finite and at least 0, got {margin}")
    groups = tied_layers(module)
    for name, layers in groups.items():
        if not all(torch.equal(layer.grid, layers[0].grid) for layer in layers):
            raise ValueError(f"{label(name)} shares its weight with a layer that has another range")
    fitting = _Fitting(groups, Probe(module, (x, *args), kwargs), Ranks(module, sync), margin)
    tensors = [layers[0].spline_weight for layers in groups.values()]
    tensors += [layer.grid for layers in groups.values() for layer in layers]
    originals = [tensor.clone() for tensor in tensors]
    try:
        fitting.fit_all()
    except BaseException:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)
        raise


class _Fitting:
    """Fits layers in the order that they run, so that each sees the fitted ones before it."""

    def __init__(
        self, groups: dict[str, list[SplineLayer]], probe: Probe, ranks: Ranks, margin: float
    ) -> None:
        self.groups, self.probe, self.ranks, self.margin = groups, probe, ranks, margin
        self.names = {layer: name for name, layers in groups.items() for layer in layers}

    def fit_all(self) -> None:
        calls = self._count_calls()
        # No input can leave these ranges, and another would change the function or stall training.
        modules = self.probe.module.modules()
        fixed: set[SplineLayer] = {each.outer for each in modules if isinstance(each, KASAM)}
        fixed |= {layer for layer in self.names if layer.extrapolation == "periodic"}
        pending = [name for name in calls if fixed.isdisjoint(self.groups[name])]

        def fit_on_arrival(layer: SplineLayer, rows: Tensor) -> None:
            if pending[:1] == [self.names[layer]] and calls[pending[0]] == 1 and len(rows):
                self._fit(pending.pop(0), [rows])

        # One run fits a whole stretch of layers that are each called once. A layer that is called
        # more often needs runs to itself, since its range must hold all its calls.
        while pending:
            first = pending[0]
            if calls[first] > 1:
                self._fit_repeated(pending.pop(0))
                continue
            self.probe.run(fit_on_arrival)
            if pending[:1] == [first]:  # only other ranks reach it
                self._fit(pending.pop(0), [])

    def _count_calls(self) -> Counter[str]:
        """The most calls of each layer on any rank, in the order of their first calls."""
        calls: Counter[str] = Counter()

        def count(layer: SplineLayer, rows: Tensor) -> None:
            self.probe.check_finite(layer, rows)
            if len(rows):
                calls[self.names[layer]] += 1

        with self.ranks.failing_together():
            self.probe.run(count)
        most = functools.reduce(operator.or_, self.ranks.gather(calls))
        if not most:
            raise ValueError("no data reaches any spline layer")
        return most

    def _fit_repeated(self, name: str) -> None:
        """A layer that feeds itself moves its own inputs, so its range widens until they fit."""
        layer = self.groups[name][0]
        original = layer.grid.clone(), coefficients_by_feature(layer).clone()
        self._fit(name, self._all_calls(name))
        for _ in range(_MOST_WIDENINGS):
            x, lo, hi = self._pool(name, self._all_calls(name))
            current = layer.grid.to(lo.device).double()
            beyond = torch.stack([(lo - current[0]).clamp(max=0), (hi - current[1]).clamp(min=0)])
            if not beyond.any():
                return
            self._move(name, *original, current + 2 * beyond, x)

    def _all_calls(self, name: str) -> list[Tensor]:
        seen: list[Tensor] = []

        def keep(layer: SplineLayer, rows: Tensor) -> None:
            if self.names[layer] == name:
                seen.append(rows.clone())

        self.probe.run(keep)
        return seen

    def _fit(self, name: str, calls: list[Tensor]) -> None:
        layer = self.groups[name][0]
        x, lo, hi = self._pool(name, calls)
        if (lo <= hi).any():
            dtype = compute_dtype(layer.spline_weight.dtype)
            new = _spanning(lo, hi, layer.grid.to(lo.device), self.margin, dtype)
            self._move(name, layer.grid, coefficients_by_feature(layer), new, x)

    def _pool(self, name: str, calls: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's data and all ranks' extremes, on a device that has float64."""
        layer = self.groups[name][0]
        grid = layer.grid
        x = torch.cat(calls) if calls else layer.spline_weight.new_empty(0, grid.shape[1])
        with self.ranks.failing_together():
            self.probe.check_finite(layer, x)
        x = x.to(grid.device if bounds_dtype(grid.device) == torch.float64 else "cpu")
        extremes = x.new_full(grid.shape, -math.inf)
        if len(x):
            extremes = torch.stack([-x.amin(0), x.amax(0)])
        negated_lo, hi = self.ranks.reduce(extremes.double(), "MAX")
        return x, -negated_lo, hi

    def _move(self, name: str, old: Tensor, coefficients: Tensor, new: Tensor, x: Tensor) -> None:
        layer = self.groups[name][0]
        new = new.to(old.dtype)
        check_bounds(new.cpu())
        ranges = old.to(x.device).double(), new.double()
        with torch.autocast(x.device.type, enabled=False):
            moved = refit.move_range(
                layer.spec, *ranges, x, coefficients.to(x.device), self.ranks.reduce
            )
        if not moved.isfinite().all():
            raise ValueError(f"the weights of {label(name)} are not finite in {moved.dtype}")
        layer.spline_weight.copy_(as_weight(layer, moved))
        for each in self.groups[name]:
            each.grid.copy_(new)


def _spanning(lo: Tensor, hi: Tensor, old: Tensor, margin: float, dtype: torch.dtype) -> Tensor:
    """The range for data from `lo` to `hi`, on which `dtype` can tell the cells apart."""
    limits, span = torch.finfo(dtype), hi - lo
    noise = (_ROUNDINGS * limits.eps * torch.maximum(lo.abs(), hi.abs())).clamp(limits.tiny**0.5)
    room = torch.maximum((old[1] - old[0] - span) / 2, noise)
    room = torch.where(span <= noise, room, margin * span)
    return torch.stack([lo - room, hi + room])
