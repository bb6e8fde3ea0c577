"""The rule by which "auto" takes CUDA, and the script that feeds it, with made-up timings."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from kasam.bench.cases import Case
from kasam.bench.contenders import Setting
from kasam.bench.race import Measurement, Race
from kasam_ops import backends, kernels
from kasam_ops.backends import measured, portable

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts/measure_cuda_wins.py"))
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
LINEAR, CONV = Case(64, 8, 16, 8), Case(4, 2, 4, 8, size=(6, 6))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A card named "Card", whose two back ends are spies on the portable one."""
    spies = {name: mock.Mock(wraps=portable) for name in ("triton", "cuda")}
    monkeypatch.setattr(backends, "_load", spies.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    monkeypatch.setattr(kernels, "select", lambda name, _: backends.select.__wrapped__(name, GPU))
    monkeypatch.setattr(measured, "TABLE", tmp_path / "wins.json")
    measured.TABLE.write_text("{}")
    return spies


def measure(case, forward, backward, card="Card", difference=0.0):
    """Records CUDA's times, where Triton takes one second for each pass."""
    times = {
        "kasam-cuda": Measurement(forward + backward, forward, None, difference),
        "kasam-triton": Measurement(2.0, 1.0, None, 0.0),
    }
    SCRIPT["record"](card, SCRIPT["speedups"](Race(Setting(case, GPU), times, {}, 0)))


def chosen(machine, case):
    """The back ends of the forward and the backward pass."""
    for spy in machine.values():
        spy.reset_mock()
    x, upstream = case.tensors(CPU)
    case.module(CPU)(x).backward(upstream)
    passes = ("forward", "backward")
    return [name for each in passes for name, spy in machine.items() if getattr(spy, each).called]


def test_the_shipped_table_holds_only_clear_wins():
    wins = [each for card in measured.read_table().values() for each in card.values()]
    assert min(wins, default=SCRIPT["LEAST_SPEEDUP"]) >= SCRIPT["LEAST_SPEEDUP"]


def test_without_a_measurement_on_this_card_auto_is_triton_itself(machine):
    measure(LINEAR, 0.1, 0.1, card="Another card")
    assert backends.select.__wrapped__("auto", GPU) is machine["triton"]


@pytest.mark.parametrize("case", [LINEAR, CONV])
def test_each_pass_goes_to_cuda_only_after_a_clear_win(machine, case):
    measure(case, 0.5, 0.95)
    assert chosen(machine, case) == ["cuda", "triton"]
    measure(case, 2.0, 0.5)
    assert chosen(machine, case) == ["triton", "cuda"]


def test_a_win_covers_nearby_sizes_and_nothing_else(machine):
    measure(LINEAR, 0.5, 0.5)
    measure(CONV, 2.0, 2.0)
    assert chosen(machine, Case(70, 7, 18, 9)) == ["cuda", "cuda"]
    for other in (
        Case(128, 8, 16, 8),
        Case(64, 8, 16, 32),
        Case(64, 8, 16, 8, order=2),
        Case(64, 8, 16, 8, dtype=torch.bfloat16),
    ):
        assert chosen(machine, other) == ["triton", "triton"]
    matmul = torch.backends.cuda.matmul
    usual, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert chosen(machine, LINEAR) == ["triton", "triton"]
    finally:
        matmul.fp32_precision = usual


def test_a_win_is_ignored_where_the_cuda_kernels_are_not_built(machine):
    measure(LINEAR, 0.5, 0.5)
    machine["cuda"].unavailable.return_value = "not built"
    assert chosen(machine, LINEAR) == ["triton", "triton"]


@pytest.mark.parametrize("difference", [0.5, float("nan")])
def test_a_wrong_kernel_is_not_recorded(machine, difference):
    with pytest.raises(SystemExit, match="disagree"):
        measure(LINEAR, 0.5, 0.5, difference=difference)
    assert measured.read_table() == {}
