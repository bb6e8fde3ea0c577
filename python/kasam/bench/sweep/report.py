"""A sweep's results, as JSON values and as text."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from kasam.bench.report import as_memory, as_ratio, as_time
from kasam.bench.sweep.measure import Outcome
from kasam.table import format_table

_TITLES = (
    "trial",
    "speed-up",
    "kasam",
    "of peak",
    "of bandwidth",
    "memory",
    "baseline's",
    "baseline",
    "threads",
    "mode",
    "case",
)


def as_json(outcome: Outcome) -> dict[str, Any]:
    figures = dataclasses.asdict(outcome)
    trial = figures.pop("trial") | {"case": outcome.trial.case.name}
    return trial | {"speedup": outcome.speedup} | figures


def row(outcome: Outcome) -> tuple[str, ...]:
    trial = outcome.trial
    return (
        str(trial.number),
        as_ratio(outcome.speedup),
        as_time(outcome.seconds[outcome.ours]),
        f"{outcome.share_of_peak:.0%}",
        f"{outcome.share_of_bandwidth:.0%}",
        as_memory(outcome.peak_bytes),
        as_memory(outcome.baseline_peak_bytes),
        outcome.baseline or "-",
        f"{trial.threads} {trial.instruction_set or ''}".strip(),
        trial.mode,
        trial.case.name,
    )


def table(outcomes: Sequence[Outcome]) -> str:
    """The worst speed-up first."""
    ordered = sorted(outcomes, key=lambda each: each.speedup or float("inf"))
    return format_table([_TITLES, *map(row, ordered)], ">>>>>>>")


def summary(outcomes: Sequence[Outcome]) -> str:
    speedups = [each.speedup for each in outcomes if each.speedup]
    if not speedups:
        return "No baseline could run."
    slower, doubled = sum(each < 1 for each in speedups), sum(each >= 2 for each in speedups)
    return (
        f"Of {len(speedups)} trials with a baseline, {slower} are slower than it and {doubled} at "
        f"least 2x faster. Worst {as_ratio(min(speedups))}, "
        f"geometric mean {as_ratio(statistics.geometric_mean(speedups))}."
    )
