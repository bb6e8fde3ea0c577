"""The cases and contenders of `kasam bench`, for pytest-benchmark's saved runs and comparisons."""

import pytest
import torch

from kasam.bench.contenders import CONTENDERS, Entry, Setting
from kasam.bench.memory import peak_bytes
from kasam.bench.timing import synchronize


@pytest.fixture
def entry(request, case, name):
    device = request.config.getoption("device")
    setting = Setting(case, device, not request.config.getoption("no_compile"))
    if reason := CONTENDERS[name].why_not(setting):
        pytest.skip(reason)
    torch.compiler.reset()
    return Entry(CONTENDERS[name], setting, case.module(device), *case.tensors(device))


def measure(benchmark, function, device):
    def finished():
        function()
        synchronize(device)

    finished()  # compiles
    benchmark(finished)
    benchmark.extra_info["peak_bytes"] = peak_bytes(function, device)


def test_step(benchmark, case, entry):
    benchmark.group = f"{case.name}: forward and backward"
    measure(benchmark, entry.step, entry.x.device)


def test_forward(benchmark, case, entry):
    benchmark.group = f"{case.name}: forward"
    with torch.no_grad():
        measure(benchmark, entry.forward, entry.x.device)
