"""How our own cost grows. Each test times its two sides in turns, and prints their ratio."""

import dataclasses
import re
import subprocess
import sys

import pytest
import torch

from kasam.bench.cases import Case
from kasam.bench.contenders import CONTENDERS, Entry, Setting
from kasam.bench.memory import peak_bytes
from kasam.bench.timing import median_seconds

CPU = torch.device("cpu")
LARGE = [
    Case(65536, 32, 1, 64),
    Case(2**20, 1, 1, 64),
    Case(32768, 16, 16, 13),
    Case(4096, 256, 256, 8),
    Case(4096, 128, 128, 256),
    Case(16384, 128, 128, 8, model="activation"),
    Case(64, 16, 32, 8, size=(16, 16)),
]
for_large_cases = pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)


def step_of(case, threads=2):
    step = Entry(CONTENDERS["kasam"], Setting(case, CPU), case.module(CPU), *case.tensors(CPU)).step

    def on_threads():
        torch.set_num_threads(threads)
        return step()

    on_threads()
    return on_threads


def time_ratio(step, other):
    seconds = median_seconds({"step": step, "other": other}, CPU, 0.5)
    return seconds["step"] / seconds["other"]


@pytest.fixture
def show(capsys):
    threads = torch.get_num_threads()

    def to_the_terminal(text):
        with capsys.disabled():
            print(f"\n{text}", end=" ")

    yield to_the_terminal
    torch.set_num_threads(threads)


@for_large_cases
def test_ten_times_the_batch(show, case):
    large, small = step_of(case), step_of(dataclasses.replace(case, batch=case.batch // 10))
    peaks = [peak_bytes(step, CPU) for step in (large, small)]
    memory = f"{peaks[0] / peaks[1]:.1f}x" if all(peaks) else "unknown"
    show(f"{case.name}, over a tenth: time {time_ratio(large, small):.1f}x, memory {memory}")


@pytest.mark.parametrize("width", [(256, 256), (784, 64), (64, 784)], ids=str)
def test_from_8_to_128_bases(show, width):
    fine, coarse = (step_of(Case(4096, *width, bases)) for bases in (128, 8))
    show(f"{width}, K=128 over K=8: {time_ratio(fine, coarse):.2f}x the time")


@for_large_cases
def test_two_threads(show, case):
    show(f"{case.name}: {time_ratio(step_of(case, 1), step_of(case, 2)):.2f}x on two threads")


def test_import(show):
    command = [sys.executable, "-X", "importtime", "-c", "import torch, kasam"]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(3)]
    microseconds = sorted(int(re.findall(r"(\d+) \| kasam$", run.stderr, re.M)[0]) for run in runs)
    show(f"import kasam adds {microseconds[1] / 1e3:.0f} ms")
