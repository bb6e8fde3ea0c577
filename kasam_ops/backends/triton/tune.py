"""Measures this card's section of the tile table: python -m kasam_ops.backends.triton.tune"""

import argparse
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.testing

from kasam_ops.backends.triton import launch, tiles, workloads
from kasam_ops.backends.triton.launch import Launch
from kasam_ops.backends.triton.tiles import Card, Tile
from kasam_ops.backends.triton.workloads import Workload

# Milliseconds for a workload on a card; infinite if its kernels are unfit to ship.
Measure = Callable[[Workload, Card], float]

# A smaller gain than this may be noise.
_WORTHWHILE = 0.97
_BASIS_COUNTS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_LEAST_SHARED_MEMORY = 99 * 1024


def neighbours(entry: str, tile: Tile) -> Iterator[Tile]:
    """The tiles one step from `tile` that the entry's kernel can take."""
    least = 16 if entry.startswith(("dot", "runs")) else 1
    lowest = Tile(least, least, 4 if entry.startswith("histogram") else least, 2, 1)
    highest = Tile(1024, 256, 1 if entry.startswith("few") else 256, 16, 5)
    for field, value in tile._asdict().items():
        if field == "stages" and not entry.startswith(("dot", "histogram")):
            continue
        for other in (value - 1, value + 1) if field == "stages" else (value // 2, value * 2):
            if getattr(lowest, field) <= other <= getattr(highest, field):
                yield tile._replace(**{field: other})


def best_tile(card: Card, entry: str, measure: Measure) -> Tile:
    """Walks from the present tile to its fastest neighbour, until none is faster."""
    workload, times = workloads.for_entry(entry), dict[Tile, float]()

    def time(tile: Tile) -> float:
        if tile not in times:
            trial = dataclasses.replace(card, tiles=card.tiles | {entry: tile})
            times[tile] = measure(workload, trial)
        return times[tile]

    best = card.tiles[entry]
    while True:
        rival = min(neighbours(entry, best), key=time)
        if not time(rival) < _WORTHWHILE * time(best):
            return best
        best = rival


def best_limit(card: Card, name: str, measure: Measure) -> int:
    """The largest K up to which the dense kernels beat the sparse ones."""
    kernel, _, arithmetic = name.partition(".")
    results = ("forward", "input") if kernel == "dot" else ("weight",)
    shape = (2**18, 64, 1) if kernel == "histogram" else (8192, 256, 256)

    def time(num_basis: int, limit: int) -> float:
        trial = dataclasses.replace(card, limits=card.limits | {name: limit})
        passes = [Workload(each, *shape, num_basis, arithmetic or "float32") for each in results]
        return sum(measure(each, trial) for each in passes)

    best = 0
    for num_basis in _BASIS_COUNTS:
        if time(num_basis, num_basis) > time(num_basis, 0):
            break
        best = num_basis
    return best


def tune(card: Card, measure: Measure, only: str = "") -> Card:
    """`card` with better values for the entries whose names contain `only`."""
    # Each tile is timed on its own kernel, whatever an earlier run found for the limits.
    trial = dataclasses.replace(card, limits=dict.fromkeys(card.limits, 64))
    for entry, tile in card.tiles.items():
        if only in entry:
            best = best_tile(trial, entry, measure)
            trial = dataclasses.replace(trial, tiles=trial.tiles | {entry: best})
            print(f"{entry}: {list(tile)} -> {list(best)}", flush=True)
    limits = dict(card.limits)
    for name, limit in card.limits.items():
        if only in name:
            limits[name] = best_limit(trial, name, measure)
            print(f"{name}: {limit} -> {limits[name]}", flush=True)
    return dataclasses.replace(trial, limits=limits)


def format_table(table: dict[str, Any]) -> str:
    """JSON with a line for each tile."""
    text = json.dumps(table, indent=2)
    return re.sub(r"\[[\d,\s]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def _measure(workload: Workload, card: Card) -> float:
    run = workload.prepare(card, "cuda")
    spy = mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__)
    try:
        with spy as calls:
            run()
    except triton.OutOfResources:
        return math.inf
    portable = tiles.family(torch.cuda.current_device()) == "sm_80"
    for start in (call.args[0] for call in calls.call_args_list):
        too_large = portable and start.compiled.metadata.shared > _LEAST_SHARED_MEMORY
        lost_stages = start.entry and start.stages != card.tiles[start.entry].stages
        if start.compiled.n_spills or too_large or lost_stages:
            return math.inf
    # Replaying a graph leaves out the time that Python takes to launch.
    return float(triton.testing.do_bench_cudagraph(run, return_mode="median"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="tune only the entries whose names contain this")
    parser.add_argument("--output", type=Path, default=tiles.TABLE_PATH, help="the file to write")
    options = parser.parse_args(arguments)
    table = tiles.read_table()
    if not any(
        options.only in name for part in ("tiles", "limits") for name in table["sm_90"][part]
    ):
        parser.error(f"no entry's name contains {options.only!r}")
    if reason := launch.unavailable(torch.device("cuda")):
        parser.error(f"cannot tune here: {reason}")
    index = torch.cuda.current_device()
    card = tune(tiles.card_at(index), _measure, options.only)
    scope = f", entries with {options.only!r}" if options.only else ""
    table[tiles.family(index)] = {
        "measured_on": f"{torch.cuda.get_device_name(index)}, Triton {triton.__version__}{scope}",
        "limits": card.limits,
        "tiles": card.tiles,
    }
    options.output.write_text(format_table(table))
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
