"""Times several functions in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_TURNS = 15
_FEWEST_TURNS = 3


def median_seconds(
    functions: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Each function's time for one call, from about `seconds` of calls to each.

    A turn is a run of calls, and the result is the median over turns. A slow function gets three
    turns, or fewer once it has taken four times its share.
    """
    turn = seconds / _TURNS
    calls = dict.fromkeys(functions, 1)
    spent = dict.fromkeys(functions, 0.0)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    running = list(functions)
    while running:
        for name in running:
            elapsed = _time_calls(functions[name], calls[name], device)
            # A short turn only tells how many calls will fill the next.
            if elapsed >= turn / 2:
                samples[name].append(elapsed / calls[name])
                spent[name] += elapsed
            calls[name] = max(1, round(calls[name] * turn / max(elapsed, 1e-9)))
        running = [
            name
            for name in running
            if spent[name] < seconds * (4 if len(samples[name]) < _FEWEST_TURNS else 1)
        ]
    return {name: statistics.median(each) for name, each in samples.items()}


def _time_calls(function: Callable[[], object], calls: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize(device)
    return time.perf_counter() - start


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
