"""Runs a trial, and compares it with the baselines and with the machine's limits."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from kasam.bench import limits
from kasam.bench.cases import Case
from kasam.bench.contenders import BASELINES, Setting
from kasam.bench.memory import peak_bytes
from kasam.bench.modes import MODES
from kasam.bench.race import line_up
from kasam.bench.sweep.draw import Trial
from kasam.bench.timing import median_seconds
from kasam.layers.base import SplineLayer
from kasam_ops.backends import cpu
from kasam_ops.spec import compute_dtype

_MOST_SCRATCH = 2**30


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A trial's figures. `seconds` has each contender's, and the peaks are of one step."""

    trial: Trial
    seconds: dict[str, float]
    skipped: dict[str, str]
    differences: dict[str, float]
    ours: str
    baseline: str | None
    peak_bytes: int | None
    baseline_peak_bytes: int | None
    share_of_peak: float
    share_of_bandwidth: float

    @property
    def speedup(self) -> float | None:
        return self.seconds[self.baseline] / self.seconds[self.ours] if self.baseline else None


def measure(trial: Trial, device: torch.device, compile: bool, seconds: float) -> Outcome:
    """Leaves torch's number of threads, and the instruction set, as the trial has them."""
    torch.set_num_threads(trial.threads)
    if trial.instruction_set:
        cpu.set_instruction_set(trial.instruction_set)
    case, passes = trial.case, MODES[trial.mode].passes
    setting = Setting(case, device, compile, trial.mode, _MOST_SCRATCH)
    # Eager transforms cost more than a small layer, whoever computes it.
    ours = ["kasam", "kasam-compiled"][: 1 + (MODES[trial.mode].compiles == "step")]
    entries, skipped, differences = line_up(setting, [*ours, *BASELINES])
    times = median_seconds({name: each.step for name, each in entries.items()}, device, seconds)
    best = min(times.keys() & ours, key=times.__getitem__)
    baseline = min(times.keys() & BASELINES, key=times.__getitem__, default=None)
    multiply_adds, touched = least_work(case)
    rate, bandwidth = _limits(
        device, trial.threads, trial.instruction_set, compute_dtype(case.dtype)
    )
    return Outcome(
        trial,
        times,
        skipped,
        differences,
        best,
        baseline,
        peak_bytes(entries[best].step, device),
        peak_bytes(entries[baseline].step, device) if baseline else None,
        passes * multiply_adds / rate / times[best],
        passes * touched / bandwidth / times[best],
    )


@functools.cache
def _limits(
    device: torch.device, threads: int, instruction_set: str | None, dtype: torch.dtype
) -> tuple[float, float]:
    return limits.multiply_add_rate(device, dtype), limits.copy_bandwidth(device)


def least_work(case: Case) -> tuple[int, int]:
    """The multiply-adds, and the bytes read or written, of the spline layers' forward pass."""
    counts = []

    def count(layer: Any, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        (x,), weight = inputs, layer.spline_weight
        bases = weight.shape[layer.basis_axis]
        taps = len(layer.spec.densities) * (layer.spline_order + 1)
        edges, positions = weight.numel() // bases, y.numel() // y.shape[1]
        base = layer.base_weight is not None
        used_weights = edges * (min(bases, positions * taps) + base)
        elements = x.numel() + y.numel() + used_weights
        counts.append((edges * positions * (taps + base), elements * x.itemsize))

    module: nn.Module = case.module(torch.device("meta"))
    for layer in module.modules():
        if isinstance(layer, SplineLayer):
            layer.register_forward_hook(count)
    module(torch.empty(case.input_shape, dtype=case.dtype, device="meta"))
    return sum(each[0] for each in counts), sum(each[1] for each in counts)
