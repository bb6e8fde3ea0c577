"""Builds kasam in place, then tests and times its GPU kernels. It needs no network."""

import argparse
import contextlib
import dataclasses
import json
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
# A step each, because `kasam bench` writes its results only at the end. The targets come first.
BENCHMARKS = {
    "gpu-bfloat16": ["--suite", "gpu", "--dtype", "bfloat16"],
    "gpu-float32": ["--suite", "gpu", "--dtype", "float32"],
    "gpu-conv": ["--suite", "gpu-conv"],
}
# pytest's -k for each process. The huge tensors share one, so that they take turns with memory.
TEST_SHARES = {
    "cuda": "on_cuda and not (billion or sanitizer)",
    "huge": "billion",
    "triton-large": "on_triton and a_large_case",
    "triton-random": "on_triton and a_random_case",
    "triton-others": "on_triton and not (a_large_case or a_random_case or billion or sanitizer)",
}
# The tests get this share of the time, so that a slow one cannot crowd out the benchmarks.
TESTING_SHARE = 0.5


@dataclasses.dataclass
class Step:
    name: str
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    needs_build: bool = True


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
    # Libraries probe the driver with calls that may fail. A failed call of ours raises anyway.
    memcheck = [*sanitizer, "memcheck", "--report-api-errors", "no"]
    check = [*KASAM, "check", "--device", "cuda", "--backend"]
    untimed = [*KASAM, "bench", "--seconds", "0.001", "--no-compile", "--against", "kasam"]
    steps = [
        Step("info", [*KASAM, "info"]),
        Step("check-triton", [*check, "triton"], needs_build=False),
        Step("check-cuda", [*check, "cuda"]),
        *(
            Step(f"tests-{name}", [*PYTEST, "-k", tests], needs_build="triton" not in name)
            for name, tests in TEST_SHARES.items()
        ),
        Step("memcheck", [*memcheck, *PYTEST, "-k", "sanitizer"], uncached),
        Step("racecheck", [*sanitizer, "racecheck", *PYTEST, "-k", "sanitizer and on_cuda"]),
        # These fill Triton's cache, so that the benchmarks wait only for the baselines' compiler.
        *(
            Step(f"compile-{name}", [*untimed, *cases], needs_build=False)
            for name, cases in BENCHMARKS.items()
        ),
    ]
    for step in steps:
        step.environment = step.environment | {"OMP_NUM_THREADS": "2"}  # they share the cores
    return steps


def benchmark_steps(output: Path) -> list[Step]:
    bench = [*KASAM, "bench", "--seconds", "0.1", "--against", *RIVALS]
    return [
        Step(f"bench-{name}", [*bench, *cases, "--json", str(output / f"{name}.json")])
        for name, cases in BENCHMARKS.items()
    ]


def large_k_lines(output: Path) -> list[str]:
    """The float32 forward pass at the largest K, if it was timed, beside the published figure."""
    path = output / "gpu-float32.json"
    if not path.exists():
        return []
    results = json.loads(path.read_text())["results"]
    result = max(results, key=lambda each: each["case"]["num_basis"])
    times = result["contenders"]
    per_second = result["forward_picoseconds_per_edge"] / times["kasam"]["forward_seconds"]
    figures = [
        f"{name} {per_second * times[name]['forward_seconds']:.3g}"
        for name in ("kasam-triton", "kasam-cuda")
        if name in times
    ]
    title = f"float32 forward pass at K = {result['case']['num_basis']}, in picoseconds per edge"
    return [f"{title}: {', '.join(figures)}; lmKAN's authors report 0.63"]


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

    steps = checking_steps()
    with ThreadPoolExecutor(len(steps)) as pool:
        checks = [pool.submit(passes, s, TESTING_SHARE) for s in steps if not s.needs_build]
        built = all(passes(step) for step in build_steps())
        if built:
            checks += [pool.submit(passes, s, TESTING_SHARE) for s in steps if s.needs_build]
    results = [built, *(each.result() for each in checks)]
    if built:
        results += [passes(step) for step in benchmark_steps(output)]
    for line in large_k_lines(output):
        print(line)
        lines.append(line)
    (output / "summary.txt").write_text("\n".join(lines) + "\n")
    return all(results)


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
