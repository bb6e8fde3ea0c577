"""Race every interface on random cases, and list the worst speed-ups first."""

import argparse
import json
from pathlib import Path

from tqdm import tqdm

from kasam import environment
from kasam.bench.sweep import report
from kasam.bench.sweep.draw import draw
from kasam.bench.sweep.measure import measure
from kasam.cli import options
from kasam_ops.backends import cpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--trials", type=options.positive_int, default=110, help="how many; default: 110"
    )
    which.add_argument("--only", nargs="+", type=int, metavar="TRIAL", help="by their numbers")
    parser.add_argument(
        "--scale",
        type=options.positive_float,
        default=1,
        help="multiplies the largest size; default: 1",
    )
    parser.add_argument("--device", type=options.device, help="default: a GPU, if there is one")
    parser.add_argument(
        "--no-compile", action="store_true", help="keep baselines off torch.compile"
    )
    parser.add_argument(
        "--seconds", type=options.positive_float, default=0.2, help="for each; default: 0.2"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")


def run(args: argparse.Namespace) -> int:
    device = args.device or environment.devices()[-1]
    if args.json:
        options.check_writable(args.json)
    builds = cpu.instruction_sets() if device.type == "cpu" else ()
    # The plain build only counts where it is the one that users get.
    builds = builds[1:] or builds
    results = {"seed": args.seed, "scale": args.scale, "compile": not args.no_compile}
    results |= {"hardware": environment.hardware(device), "versions": environment.versions()}
    outcomes = []
    for number in tqdm(args.only or range(args.trials), unit="trial", leave=False):
        trial = draw(args.seed, number, builds, args.scale)
        outcomes.append(measure(trial, device, not args.no_compile, args.seconds))
        if args.json:  # after every trial, since a sweep is long
            results["trials"] = [report.as_json(each) for each in outcomes]
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    print(report.table(outcomes), report.summary(outcomes), sep="\n\n")
    if args.no_compile:
        print("No baseline is compiled, which flatters the speed-ups.")
    return 0
