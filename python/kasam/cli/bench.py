"""Race the layers against the fastest other ways to compute them."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

import torch

from kasam import environment
from kasam.bench import report
from kasam.bench.cases import LAYOUTS, MODELS, VALUES, Case
from kasam.bench.contenders import CONTENDERS, DEFAULT, QUICK, Setting
from kasam.bench.limits import copy_bandwidth
from kasam.bench.race import race
from kasam.bench.suites import SUITES
from kasam.cli import options
from kasam_ops.backends import cpu
from kasam_ops.spec import EXTRAPOLATIONS

_CONVOLUTION_OPTIONS = ("kernel", "stride", "padding", "groups")
_CASE_OPTIONS = (
    *_CONVOLUTION_OPTIONS,
    "size",
    "model",
    "order",
    "extrapolation",
    "values",
    "layout",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to time")
    cases = what.add_mutually_exclusive_group()
    cases.add_argument("--suite", nargs="+", choices=SUITES, help="default: the device's own")
    cases.add_argument(
        "--shape",
        action="append",
        type=_shape,
        metavar="B,I,O,K",
        help="batch, inputs, outputs and bases; may be repeated",
    )
    what.add_argument("--size", type=_numbers, metavar="HxW", help="makes it a convolution")
    for name in _CONVOLUTION_OPTIONS:
        default = getattr(Case, name)
        what.add_argument(f"--{name}", type=int, help=f"of the convolution; default: {default}")
    what.add_argument("--model", choices=MODELS, help="default: layer")
    what.add_argument("--order", type=int, help="default: 3")
    what.add_argument("--extrapolation", choices=EXTRAPOLATIONS, help="default: fade")
    what.add_argument("--values", choices=VALUES, help="how x is drawn; default: uniform")
    what.add_argument("--layout", choices=LAYOUTS, help="of x; default: contiguous")
    what.add_argument("--dtype", choices=options.DTYPE_NAMES, help="default: float32")

    how = parser.add_argument_group("how to time it")
    how.add_argument("--quick", action="store_true", help="small shapes and no torch.compile")
    how.add_argument("--device", type=options.device, help="default: a GPU, if there is one")
    how.add_argument("--threads", type=options.positive_int, help="default: torch's choice")
    how.add_argument("--instruction-set", help="of the C++ kernels; see `kasam info`")
    how.add_argument(
        "--against",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help=f"any of {', '.join(CONTENDERS)}",
    )
    how.add_argument("--no-compile", action="store_true", help="keep baselines off torch.compile")
    how.add_argument(
        "--seconds", type=options.positive_float, help="for each pass of each; default: 0.5"
    )
    how.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE or standard output"
    )


def run(args: argparse.Namespace) -> int:
    device = args.device or _default_device(args.suite)
    cases = _cases(args, device)
    if args.json not in (None, "-"):
        options.check_writable(Path(args.json))
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.instruction_set:
        cpu.set_instruction_set(args.instruction_set)
    compiling = not (args.quick or args.no_compile)
    names = args.against or (QUICK if args.quick else DEFAULT)
    seconds = args.seconds or (0.2 if args.quick else 0.5)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # the convolution baselines at their best
    bandwidth = copy_bandwidth(device) if device.type == "cuda" else None

    def show(text: str) -> None:
        print(text, file=sys.stderr if args.json == "-" else sys.stdout, flush=True)

    hardware, versions = environment.hardware(device), environment.versions()
    threads = f"{hardware['instruction_set'] or 'no C++ kernels'}, threads: {hardware['threads']}"
    machine = hardware.get("gpu") or f"{hardware['processor']}, {threads}"
    show(f"kasam {versions['kasam']}, torch {versions['torch']}, on {device}: {machine}")
    show("A step is the forward pass, and the backward pass to x and the parameters.")
    if compiling:
        show("The first run of a shape waits for torch.compile.")
    else:
        show("No baseline is compiled, which flatters the speed-ups.")
    races = []
    for case in cases:
        races.append(race(Setting(case, device, compiling), names, seconds))
        show(f"\n{report.race_table(races[-1])}")
    show(f"\n{report.summary_table(races, bandwidth)}")

    if args.json:
        results = {
            "device": str(device),
            "hardware": hardware | {"copy_bytes_per_second": bandwidth},
            "versions": versions,
            "compile": compiling,
            "float32_matmul_precision": torch.get_float32_matmul_precision(),
            "results": [report.as_json(each, bandwidth) for each in races],
        }
        text = json.dumps(results, indent=2) + "\n"
        (sys.stdout.write if args.json == "-" else Path(args.json).write_text)(text)
    return 0


def _default_device(suites: list[str] | None) -> torch.device:
    if suites and {"cpu", "odd", "conv", "bases"}.issuperset(suites):
        return torch.device("cpu")
    if suites and {"gpu", "gpu-conv"} & set(suites) and not torch.cuda.is_available():
        raise ValueError("a GPU suite needs a CUDA device, and torch finds none")
    return environment.devices()[-1]


def _cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    changes = {name: value for name in _CASE_OPTIONS if (value := getattr(args, name)) is not None}
    if args.dtype:
        changes["dtype"] = options.DTYPE_NAMES[args.dtype]
    if args.shape:
        cases = [Case(*shape, **changes) for shape in args.shape]
    else:
        default = "quick" if args.quick else "gpu" if device.type == "cuda" else "cpu"
        listed = [case for suite in args.suite or [default] for case in SUITES[suite]]
        changed = [dataclasses.replace(case, **changes) for case in listed]
        # A target belongs to the case as it is listed.
        cases = [
            case if case in listed else dataclasses.replace(case, target=None) for case in changed
        ]
    if changes.keys() & set(_CONVOLUTION_OPTIONS) and not any(case.convolves for case in cases):
        raise ValueError(
            "--kernel, --stride, --padding and --groups need a convolution: give --size"
        )
    return list(dict.fromkeys(cases))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(options.positive_int(each.strip()) for each in re.split("[,x]", text))


def _shape(text: str) -> tuple[int, ...]:
    if len(numbers := _numbers(text)) != 4:
        raise argparse.ArgumentTypeError(f"expected four numbers, B,I,O,K, got {text!r}")
    return numbers
