"""Builds kasam in place, then tests and times its GPU kernels. It needs no network."""

import argparse
import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = "build/gpu-check"
GPU_TESTS = "tests/kasam_ops/test_gpu.py"
KASAM = [sys.executable, "-m", "kasam"]
PYTEST = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", GPU_TESTS]
RIVALS = ["dense-compiled", "embedding-bag", "inkan", "kasam-triton", "kasam-cuda"]
# The tests get this share of the time, so that a slow one cannot crowd out the benchmarks.
TESTING_SHARE = 0.5


@dataclasses.dataclass
class Step:
    name: str
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def build_steps() -> list[Step]:
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DKASAM_CUDA=ON"]
    return [
        Step("configure", ["cmake", "-G", "Ninja", "-S", "csrc", "-B", BUILD, *options]),
        Step("build", ["cmake", "--build", BUILD]),
    ]


def checking_steps() -> list[Step]:
    """These run side by side, since most of their time goes to Triton's compiler."""
    # Without torch's cache every tensor is its own allocation, whose ends memcheck can see.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
    return [
        Step("info", [*KASAM, "info"]),
        *(
            Step(f"check-{name}", [*KASAM, "check", "--device", "cuda", "--backend", name])
            for name in ("triton", "cuda")
        ),
        Step("tests-cuda", [*PYTEST, "-k", "on_cuda"]),
        Step("tests-triton-conformance", [*PYTEST, "-k", "on_triton and matches"]),
        Step("tests-triton-others", [*PYTEST, "-k", "on_triton and not matches"]),
        Step("memcheck", [*sanitizer, "memcheck", *PYTEST, "-k", "sanitizer"], uncached),
        Step("racecheck", [*sanitizer, "racecheck", *PYTEST, "-k", "sanitizer and on_cuda"]),
    ]


def benchmark_steps(output: Path) -> list[Step]:
    bench = [*KASAM, "bench", "--seconds", "0.1", "--against", *RIVALS]
    return [
        Step(f"bench-{suite}", [*bench, "--suite", suite, "--json", str(output / f"{suite}.json")])
        for suite in ("gpu", "gpu-conv")
    ]


def run(step: Step, output: Path, deadline: float) -> str:
    """Runs a step into its log, and returns its line of the summary."""
    start = time.monotonic()
    paths = [str(ROOT), str(ROOT / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with (output / f"{step.name}.log").open("w") as log:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment | step.environment,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        except FileNotFoundError:
            return f"FAILED  {step.name}: {step.command[0]} is not on the path"
        try:
            status = process.wait(max(0, deadline - start))
        except subprocess.TimeoutExpired:
            return f"FAILED  {step.name}: out of time; allow more with --minutes"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compiler workers
            process.wait()
    if status:
        return f"FAILED  {step.name}: exit status {status}; see {step.name}.log"
    return f"passed  {step.name} in {time.monotonic() - start:.0f} s"


def run_all(card: str, output: Path, seconds: float) -> bool:
    """Whether every step passed."""
    start, lines = time.monotonic(), [card]

    def passes(step: Step, share: float = 1) -> bool:
        line = run(step, output, start + share * seconds)
        print(line, flush=True)
        lines.append(line)
        return line.startswith("passed")

    passed = all(passes(step) for step in build_steps())
    if passed:
        steps = checking_steps()
        with ThreadPoolExecutor(len(steps)) as pool:
            results = list(pool.map(lambda step: passes(step, TESTING_SHARE), steps))
        passed = all([*results, *(passes(step) for step in benchmark_steps(output))])
    (output / "summary.txt").write_text("\n".join(lines) + "\n")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "results", help="default: results/")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit; default: 9.5")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    card = torch.cuda.get_device_name()
    folder = f"{re.sub(r'[^A-Za-z0-9]+', '-', card)}-{time.strftime('%Y%m%d-%H%M%S')}"
    output = args.output.resolve() / folder
    output.mkdir(parents=True)
    print(f"Checking on {card}. The results go to {output}", flush=True)
    return 0 if run_all(card, output, args.minutes * 60) else 1


if __name__ == "__main__":
    sys.exit(main())
