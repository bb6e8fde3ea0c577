"""The KASAM paper's experiments on catastrophic forgetting: Tables 1 to 3 and the figures.

Finished trials are kept in the output folder, so the same command resumes an interrupted run.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import torch

from kasam import environment
from kasam.cli import options
from kasam.experiments.continual.run import run_experiments
from kasam.experiments.continual.tasks import NOISE_MAE, TARGETS, Settings
from kasam.experiments.storage import write_json
from kasam.table import format_table
from kasam_ops.grid import whole_number

QUICK = Settings(task1_epochs=20, task2_epochs=5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trials", type=int, help="for each model (default: 30, or 3 with --quick)")
    add(
        "--experiment",
        nargs="+",
        action="extend",
        type=str.upper,
        choices=list(TARGETS),
        help="(default: all three)",
    )
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--device", type=options.device, default="cpu", help="(default: cpu)")
    add("--quick", action="store_true", help="train for 20 + 5 epochs in place of 200 + 20")
    add("--workers", type=int, help="processes (default: torch's thread count, or 1 on a GPU)")
    add("--output", type=Path, help="folder (default: results/kasam-seed0, or the like)")


def run(args: argparse.Namespace) -> int:
    try:  # before the training, not after it
        from kasam.experiments.continual.figures import write_figures
        from kasam.experiments.continual.summary import summarize
    except ImportError as error:
        raise ImportError(f"{error}; install kasam's 'reproduce' extra") from error

    device = args.device
    seed = whole_number("--seed", args.seed, 0, 2**63 - 1)
    trials = _count("--trials", args.trials, 3 if args.quick else 30)
    cores = torch.get_num_threads() if device.type == "cpu" else 1
    workers = _count("--workers", args.workers, cores)
    settings = dataclasses.replace(QUICK if args.quick else Settings(), seed=seed)
    folder = args.output or Path("results", f"kasam{'-quick' * args.quick}-seed{seed}")
    experiments = sorted(set(args.experiment or TARGETS))

    results, seconds = run_experiments(folder, settings, experiments, trials, device, workers)
    summaries = {name: summarize(name, rows) for name, rows in results.items()}
    report = {
        "settings": dataclasses.asdict(settings) | {"trials": trials, "device": str(device)},
        "environment": environment.versions() | environment.hardware(device),
        "cpu_seconds": seconds,
        "experiments": summaries,
    }
    write_json(folder / "results.json", report, indent=1)
    for name, summary in summaries.items():
        number = list(TARGETS).index(name) + 1
        scope = "one trial" if trials == 1 else f"mean (std) of {trials} trials"
        print(f"\nTable {number}, experiment {name}: test MAE, {scope}\n")
        print(_scores(summary["rows"], judge=not args.quick))
        if trials > 1:
            print(f"\n{_welch(summary['welch_p'])}")
    print(f"\nThe noise alone gives {NOISE_MAE:.3f}.")
    print("The last three rows are not in the paper. They start from KASAM+PR's model of task 1.")
    if args.quick:
        print("This was a quick run, too short to reach the published values.")
    else:
        print("* More than two published standard deviations, and 0.003, from the published mean.")
    write_figures(folder, results, seed)
    print(f"The trials took {seconds:.0f} CPU-seconds. results.json and figures are in {folder}")
    return 0


def _count(option: str, value: int | None, default: int) -> int:
    return default if value is None else whole_number(option, value, 1)


def _scores(rows: dict[str, Any], judge: bool) -> str:
    def cell(score: dict[str, Any] | None) -> str:
        if score is None:
            return ""
        spread = "" if score["std"] is None else f" ({score['std']:.3f})"
        return f"{score['mean']:.3f}{spread}{'*' * (judge and not score.get('agrees', True))}"

    table = [["", "task 1", "published", "task 2", "published", "in the patch", "outside it"]]
    for label, row in rows.items():
        first, second = row["task1"], row["task2"]
        scores = [first, first.get("published"), second, second.get("published")]
        table.append([label, *map(cell, [*scores, row["inside"], row["outside"]])])
    return format_table(table)


def _welch(tests: list[dict[str, Any]]) -> str:
    table = [["Welch's t-test, p", "task 1", "task 2"]]
    for test in tests:
        values = [f"{test[task]:.2g}" if task in test else "" for task in ("task1", "task2")]
        table.append([" against ".join(test["rows"]), *values])
    return format_table(table)
