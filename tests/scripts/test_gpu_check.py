"""The runner behind `make gpu-check`, with small commands in place of its steps."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kasam.cli import main
from launching import child_environment

spec = importlib.util.spec_from_file_location(
    "gpu_check", Path(__file__).parents[2] / "scripts/gpu_check.py"
)
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)


def python(name, code, **options):
    return gpu_check.Step(name, [sys.executable, "-c", code], **options)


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
    checks = [python("native", ""), python("triton", "", needs_build=False)]
    passed, summary = run_all(monkeypatch, tmp_path, [python("build", "1 / 0")], checks)
    assert not passed and "bench" not in summary and "native" not in summary
    assert "passed  triton" in summary


def test_the_shares_run_every_gpu_test_once():
    selections = [*gpu_check.TEST_SHARES.values(), "sanitizer", ""]
    program = (
        f"import pytest\nfor each in {selections!r}:\n"
        f"    assert not pytest.main(['--collect-only', '-q', '-k', each, {gpu_check.GPU_TESTS!r}])"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=gpu_check.ROOT, env=child_environment(), text=True
    )
    runs = printed.split(" collected ")[:-1]
    *shares, whole = [[line for line in run.splitlines() if "::" in line] for run in runs]
    assert len(shares) == len(selections) - 1
    assert sorted(name for share in shares for name in share) == sorted(whole)


def test_the_summary_gives_the_time_for_an_edge_at_the_largest_k(tmp_path):
    path = tmp_path / "gpu-float32.json"
    options = ["--device", "cpu", "--seconds", "0.001", "--no-compile", "--against", "kasam"]
    main(["bench", "--shape", "4,2,5,16", "--shape", "4,2,5,8", *options, "--json", str(path)])
    written = json.loads(path.read_text())
    written["results"][0]["contenders"]["kasam-cuda"] = {"forward_seconds": 4 * 2 * 5 * 1.5e-12}
    path.write_text(json.dumps(written))
    (line,) = gpu_check.large_k_lines(tmp_path)
    assert "K = 16, in picoseconds per edge: kasam-cuda 1.5; lmKAN" in line


def test_a_step_ends_at_the_deadline(tmp_path):
    step = python("slow", "import signal; signal.pause()")
    assert "out of time" in gpu_check.run(step, tmp_path, time.monotonic())
