"""The timer runs on a fake clock here, so that nothing depends on the machine's speed."""

import itertools
import types

import pytest
import torch

from kasam.bench import timing


@pytest.fixture
def costing(monkeypatch):
    """Makes a function whose calls take the given times, and logs them."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def make(costs, log, name):
        def function():
            clock.now += next(costs)
            log.append(name)

        return function

    return make


def test_functions_take_turns_and_a_stall_is_ignored(costing):
    log = []
    stalling = itertools.chain([0.01] * 20, [0.3], itertools.repeat(0.01))
    functions = {"a": costing(itertools.repeat(1e-4), log, "a"), "b": costing(stalling, log, "b")}
    medians = timing.median_seconds(functions, torch.device("cpu"), 1.5)
    assert medians == pytest.approx({"a": 1e-4, "b": 0.01})
    assert len(list(itertools.groupby(log))) > 20


@pytest.mark.parametrize(("cost", "calls"), [(1.0, 3), (5.0, 1)])
def test_a_slow_function_is_called_only_a_few_times(costing, cost, calls):
    log = []
    functions = {"slow": costing(itertools.repeat(cost), log, "slow")}
    assert timing.median_seconds(functions, torch.device("cpu"), 1.0) == {"slow": cost}
    assert len(log) == calls
