"""Races CUDA against Triton on this card, and records where "auto" should take CUDA."""

import argparse
import itertools
import json

import torch

from kasam.bench.cases import Case
from kasam.bench.contenders import Setting
from kasam.bench.race import Measurement, Race, race
from kasam.bench.suites import SUITES
from kasam_ops.backends import measured, why_unavailable

# A smaller lead could be noise, or gone at the next size that shares the table's entry.
LEAST_SPEEDUP = 1.1
# Of the outputs, in any dtype. It keeps a fast, wrong kernel out of the table.
LARGEST_DIFFERENCE = 2e-2
DTYPES = (torch.bfloat16, torch.float32)


def default_cases() -> list[Case]:
    sizes = itertools.product((256, 2048, 16384), (64, 256, 512), (8, 32, 128, 512), DTYPES)
    grid = [Case(batch, width, width, bases, dtype=dtype) for batch, width, bases, dtype in sizes]
    return [*SUITES["gpu"], *SUITES["gpu-conv"], *grid]


def seconds_by_pass(times: Measurement) -> dict[measured.Pass, float]:
    return {
        "forward": times.forward_seconds,
        "backward": times.step_seconds - times.forward_seconds,
    }


def speedups(result: Race) -> dict[str, float]:
    """CUDA's speed-up over Triton in each pass, by the table's keys."""
    case = result.setting.case
    if result.skipped:
        raise SystemExit(f"{case.name}: {result.skipped}")
    both = [result.measured[name] for name in ("kasam-cuda", "kasam-triton")]
    if not all((each.difference or 0) <= LARGEST_DIFFERENCE for each in both):
        raise SystemExit(f"{case.name}: the back ends disagree; run `kasam check`")
    cuda, triton = map(seconds_by_pass, both)
    weight = (case.inputs, *[case.kernel] * len(case.size), case.num_basis, case.outputs)
    rest = (case.order, 1, (case.dtype, case.dtype), measured.allows_tf32())
    return {
        measured.workload(which, *rest, weight, case.output_shape): triton[which] / cuda[which]
        for which in cuda
        if cuda[which] > 0
    }


def record(card: str, found: dict[str, float]) -> None:
    """Replaces the entries that were measured again, and keeps all others."""
    table = measured.read_table()
    merged = table.get(card, {}) | found
    table[card] = {key: round(each, 2) for key, each in merged.items() if each >= LEAST_SPEEDUP}
    draft = measured.TABLE.with_suffix(".tmp")
    draft.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    draft.replace(measured.TABLE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape",
        action="append",
        nargs=4,
        type=int,
        metavar=("B", "I", "O", "K"),
        help="measure this shape in place of the usual ones; may be repeated",
    )
    parser.add_argument("--tf32", action="store_true", help="with TF32 matrix products allowed")
    args = parser.parse_args()
    device = torch.device("cuda")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    for backend in ("cuda", "triton"):
        if reason := why_unavailable(backend, device):
            parser.error(f"the {backend!r} back end cannot run: {reason}")
    if args.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"

    cases = [Case(b, i, o, k, dtype=dtype) for b, i, o, k in args.shape or [] for dtype in DTYPES]
    for case in cases or default_cases():
        setting = Setting(case, device, compile=False)
        found = speedups(race(setting, ["kasam-cuda", "kasam-triton"], seconds=0.1))
        record(torch.cuda.get_device_name(device), found)
        for key, speedup in found.items():
            print(f"{speedup:6.2f}x  {key}", flush=True)
    print(f"Wrote {measured.TABLE}")


if __name__ == "__main__":
    main()
