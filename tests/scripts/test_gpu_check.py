"""The runner behind `make gpu-check`, with small commands in place of its steps."""

import importlib.util
import sys
import time
from pathlib import Path

import pytest

spec = importlib.util.spec_from_file_location(
    "gpu_check", Path(__file__).parents[2] / "scripts/gpu_check.py"
)
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)


def python(name, code):
    return gpu_check.Step(name, [sys.executable, "-c", code])


def run_all(monkeypatch, output, build, checks):
    monkeypatch.setattr(gpu_check, "build_steps", lambda: build)
    monkeypatch.setattr(gpu_check, "checking_steps", lambda: checks)
    monkeypatch.setattr(gpu_check, "benchmark_steps", lambda _: [python("bench", "print('fast')")])
    return gpu_check.run_all("Some Card", output, 600), (output / "summary.txt").read_text()


def test_a_good_run_keeps_the_cards_name_and_the_logs(monkeypatch, tmp_path):
    passed, summary = run_all(monkeypatch, tmp_path, [], [python("tests", "")])
    assert passed and summary.startswith("Some Card\npassed  tests")
    assert (tmp_path / "bench.log").read_text() == "fast\n"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (python("tests", "raise SystemExit(3)"), "FAILED  tests: exit status 3"),
        (gpu_check.Step("memcheck", ["no-such-tool"]), "no-such-tool is not on the path"),
    ],
)
def test_a_failed_check_fails_the_run_but_the_benchmarks_go_on(
    monkeypatch, tmp_path, step, message
):
    passed, summary = run_all(monkeypatch, tmp_path, [], [step])
    assert not passed and message in summary and "passed  bench" in summary


def test_a_failed_build_ends_the_run(monkeypatch, tmp_path):
    passed, summary = run_all(monkeypatch, tmp_path, [python("build", "1 / 0")], [])
    assert not passed and "bench" not in summary


def test_a_step_ends_at_the_deadline(tmp_path):
    step = python("slow", "import signal; signal.pause()")
    assert "out of time" in gpu_check.run(step, tmp_path, time.monotonic())
