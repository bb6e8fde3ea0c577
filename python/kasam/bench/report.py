"""A race's results, as JSON values and as tables."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from kasam.bench.cases import dtype_name
from kasam.bench.race import Race
from kasam.table import format_table

_FORWARD = "forward_seconds"


def as_json(race: Race, bandwidth: float | None) -> dict[str, Any]:
    """`bandwidth` is the device's, in bytes a second, if it was measured."""
    case = race.setting.case
    return {
        "name": case.name,
        "case": dataclasses.asdict(case) | {"dtype": dtype_name(case.dtype)},
        "fastest_baseline": race.fastest_baseline(),
        "speedup": race.speedup(),
        "forward_speedup": race.speedup(_FORWARD),
        "forward_picoseconds_per_edge": _picoseconds_per_edge(race),
        "forward_share_of_copy_bandwidth": _share_of_bandwidth(race, bandwidth),
        "contenders": {name: dataclasses.asdict(each) for name, each in race.measured.items()},
        "skipped": race.skipped,
    }


def race_table(race: Race) -> str:
    """A row for each contender."""
    axes = len(race.setting.case.size)
    stock = f"nn.Conv{axes}d" if axes else "nn.Linear"
    rows = [("", "step", "/ kasam", "forward", "/ kasam", "peak memory", "difference")]
    rows += [
        (
            stock if name == "nn" else name,
            as_time(each.step_seconds),
            as_ratio(race.ratio(name)),
            as_time(each.forward_seconds),
            as_ratio(race.ratio(name, _FORWARD)),
            as_memory(each.peak_bytes),
            "-" if each.difference is None else f"{each.difference:.0e}",
        )
        for name, each in race.measured.items()
    ]
    lines = format_table(rows, "<>>>>>>").splitlines()
    lines += [f"{name}: {reason}" for name, reason in race.skipped.items()]
    return "\n  ".join([race.setting.case.name, *lines])


def summary_table(races: Sequence[Race], bandwidth: float | None) -> str:
    """A row for each case: our time, and the speed-up over its fastest baseline."""
    rows = [_summary(race, bandwidth) for race in races]
    columns = [title for title in rows[0] if any(row[title] != "-" for row in rows)]
    cells = [columns, *([row[title] for title in columns] for row in rows)]
    table = format_table(cells, "<" + ">" * len(columns))
    speedups = [
        each for race in races if race.setting.case.model != "sam" and (each := race.speedup())
    ]
    if len(speedups) < 2:
        return table
    return f"{table}\ngeometric mean speed-up: {as_ratio(statistics.geometric_mean(speedups))}"


def _summary(race: Race, bandwidth: float | None) -> dict[str, str]:
    case, fastest, speedup = race.setting.case, race.fastest_baseline(), race.speedup()
    target = "-"
    if case.target and speedup:
        target = f"{case.target:g}x" + ("" if speedup >= case.target else " missed")
    stock, share = race.ratio("nn"), _share_of_bandwidth(race, bandwidth)
    return {
        "case": case.name,
        "step": as_time(race.measured["kasam"].step_seconds),
        "fastest baseline": f"{fastest} {as_time(race.measured[fastest].step_seconds):>9}"
        if fastest
        else "-",
        "speed-up": as_ratio(speedup),
        "target": target,
        "forward speed-up": as_ratio(race.speedup(_FORWARD)),
        "kasam / nn": as_ratio(stock and 1 / stock),
        "ps / edge": "-" if share is None else f"{_picoseconds_per_edge(race):.3g}",
        "of bandwidth": "-" if share is None else f"{share:.0%}",
    }


def _picoseconds_per_edge(race: Race) -> float:
    return 1e12 * race.measured["kasam"].forward_seconds / race.setting.case.edges


def _share_of_bandwidth(race: Race, bandwidth: float | None) -> float | None:
    if bandwidth is None:
        return None
    return race.forward_bytes / race.measured["kasam"].forward_seconds / bandwidth


def as_time(seconds: float) -> str:
    milliseconds = 1e3 * seconds
    return f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:#.3g} ms"


def as_ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def as_memory(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.1f} MiB"
