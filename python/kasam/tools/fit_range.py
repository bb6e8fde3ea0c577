"""Ranges that fit the data."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.tools.layers import as_weight, coefficients_by_feature, label, tied_layers
from kasam.tools.probe import Probe, Ranks
from kasam_ops import refit
from kasam_ops.grid import bounds_dtype, check_bounds
from kasam_ops.spec import compute_dtype

# Values that differ by no more than this many roundings count as one constant.
_ROUNDINGS = 16


@torch.inference_mode(False)
@torch.no_grad()
def fit_range(
    module: nn.Module, x: Any, *args: Any, margin: float = 0.0, sync: bool = True, **kwargs: Any
) -> None:
    """Sets each feature's range to span what `module(x, *args, **kwargs)` sends it.

    The coefficients are refitted so that each edge keeps its values on that data as closely as
    the grid allows. A constant feature keeps its width, centred on the value. A periodic layer,
    whose range is its period, and a layer that gets no data stay as they are.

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
        calls, everywhere = self._count_calls()
        pending = [name for name in everywhere if self.groups[name][0].extrapolation != "periodic"]

        def fit_on_arrival(layer: SplineLayer, rows: Tensor) -> None:
            if pending[:1] == [self.names[layer]] and calls[pending[0]] == 1 and len(rows):
                self._fit(pending.pop(0), [rows])

        # One run fits a whole stretch of layers that are each called once. A layer that is called
        # more often needs a run to itself, since its range must hold all its calls.
        while pending:
            first = pending[0]
            if calls[first] == 1:
                self.probe.run(fit_on_arrival)
            if pending[:1] == [first]:
                self._fit(pending.pop(0), self._all_calls(first))

    def _count_calls(self) -> tuple[Counter[str], list[str]]:
        """How often this rank calls each layer, and the layers that any rank calls, in order."""
        calls: Counter[str] = Counter()

        def count(layer: SplineLayer, rows: Tensor) -> None:
            self.probe.check_finite(layer, rows)
            if len(rows):
                calls[self.names[layer]] += 1

        with self.ranks.failing_together():
            self.probe.run(count)
        names = [name for called in self.ranks.gather(list(calls)) for name in called]
        if not names:
            raise ValueError("no data reaches any spline layer")
        return calls, list(dict.fromkeys(names))

    def _all_calls(self, name: str) -> list[Tensor]:
        seen: list[Tensor] = []

        def keep(layer: SplineLayer, rows: Tensor) -> None:
            if self.names[layer] == name:
                seen.append(rows.clone())

        self.probe.run(keep)
        return seen

    def _fit(self, name: str, calls: list[Tensor]) -> None:
        layer = self.groups[name][0]
        grid, weight = layer.grid, layer.spline_weight
        device = grid.device if bounds_dtype(grid.device) == torch.float64 else torch.device("cpu")
        x = torch.cat(calls) if calls else weight.new_empty(0, grid.shape[1])
        with self.ranks.failing_together():
            self.probe.check_finite(layer, x)
        x, old = x.to(device), grid.to(device).double()
        extremes = torch.full_like(old, -math.inf)
        if len(x):
            extremes = torch.stack([-x.amin(0), x.amax(0)]).double()
        below, hi = self.ranks.reduce(extremes, "MAX")
        if hi.isinf().all():
            return
        new = _spanning(-below, hi, old, self.margin, compute_dtype(weight.dtype))
        new = new.to(grid.dtype).double()
        check_bounds(new.cpu())
        coefficients = coefficients_by_feature(layer).to(device)
        with torch.autocast(device.type, enabled=False):
            moved = refit.move_range(layer.spec, old, new, x, coefficients, self.ranks.reduce)
        if not moved.isfinite().all():
            raise ValueError(f"the weights of {label(name)} are not finite in {weight.dtype}")
        weight.copy_(as_weight(layer, moved))
        for each in self.groups[name]:
            each.grid.copy_(new.to(grid.dtype))


def _spanning(lo: Tensor, hi: Tensor, old: Tensor, margin: float, dtype: torch.dtype) -> Tensor:
    """The range for data from `lo` to `hi`, on which `dtype` can tell the cells apart."""
    limits, span = torch.finfo(dtype), hi - lo
    noise = (_ROUNDINGS * limits.eps * torch.maximum(lo.abs(), hi.abs())).clamp(limits.tiny**0.5)
    room = torch.maximum((old[1] - old[0] - span) / 2, noise)
    room = torch.where(span <= noise, room, margin * span)
    return torch.stack([lo - room, hi + room])
