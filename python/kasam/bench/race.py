"""Races the contenders on one case."""

import dataclasses
from collections.abc import Sequence

import torch

from kasam.accuracy import relative_error
from kasam.bench.contenders import CONTENDERS, Entry, Setting
from kasam.bench.memory import peak_bytes
from kasam.bench.timing import median_seconds


@dataclasses.dataclass
class Measurement:
    """One contender's figures. `difference` is its output's from ours, as a relative error."""

    step_seconds: float
    forward_seconds: float
    peak_bytes: int | None
    difference: float | None


@dataclasses.dataclass
class Race:
    """The measurements by contender, and why the others stayed out."""

    setting: Setting
    measured: dict[str, Measurement]
    skipped: dict[str, str]
    forward_bytes: int  # of x, y and the parameters: the least that a forward pass can touch

    def fastest_baseline(self, figure: str = "step_seconds") -> str | None:
        baselines = [name for name in self.measured if CONTENDERS[name].role == "baseline"]
        return min(baselines, key=lambda name: getattr(self.measured[name], figure), default=None)

    def ratio(self, name: str | None, figure: str = "step_seconds") -> float | None:
        """A contender's figure over ours; None if it did not run."""
        if name not in self.measured:
            return None
        return getattr(self.measured[name], figure) / getattr(self.measured["kasam"], figure)

    def speedup(self, figure: str = "step_seconds") -> float | None:
        """Over the baseline that is fastest by this figure."""
        return self.ratio(self.fastest_baseline(figure), figure)


def race(setting: Setting, names: Sequence[str], seconds: float = 0.5) -> Race:
    """Times our layer and the named contenders, each pass of each for about `seconds`."""
    device = setting.device
    entries, skipped, differences = line_up(setting, names)
    with torch.no_grad():
        for entry in entries.values():
            entry.forward()  # compiles
    steps = median_seconds({name: each.step for name, each in entries.items()}, device, seconds)
    with torch.no_grad():
        passes = {name: each.forward for name, each in entries.items()}
        forwards = median_seconds(passes, device, seconds)
    measured = {
        name: Measurement(
            steps[name], forwards[name], peak_bytes(entry.step, device), differences.get(name)
        )
        for name, entry in entries.items()
    }
    ours = entries["kasam"]
    touched = sum(each.nbytes for each in (ours.x, ours.upstream, *ours.module.parameters()))
    return Race(setting, measured, skipped, touched)


def line_up(
    setting: Setting, names: Sequence[str]
) -> tuple[dict[str, Entry], dict[str, str], dict[str, float]]:
    """Those that run, warmed up; why the others do not; and each result's difference from ours."""
    if setting.compile:
        # After other shapes the compiler would give up on a function, or make it generic.
        torch.compiler.reset()
    module, (x, upstream) = (
        setting.case.module(setting.device),
        setting.case.tensors(setting.device),
    )
    entries: dict[str, Entry] = {}
    skipped: dict[str, str] = {}
    differences: dict[str, float] = {}
    for name in dict.fromkeys(["kasam", *names]):
        if reason := CONTENDERS[name].why_not(setting):
            skipped[name] = reason
            continue
        try:
            entry = Entry(CONTENDERS[name], setting, module, x, upstream)
            result = entry.step()[0]
        except RuntimeError as error:
            if name == "kasam":
                raise
            # Out of memory, no compiler, or a dtype that its operators lack on this device.
            skipped[name] = f"failed: {type(error).__name__}: {error}".strip().splitlines()[0]
            continue
        entries[name] = entry
        if name == "kasam":
            ours = result
        elif name != "nn":
            differences[name] = relative_error(result, ours)
    return entries, skipped, differences
