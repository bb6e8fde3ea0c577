"""The KARA paper's autoencoders on MNIST and Fashion-MNIST: Tables 1 and 2 and the figures.

By default it trains the paper's default model. Every epoch is kept in the output folder,
so the same command resumes an interrupted run, and further cells add to the tables.
To share each batch between processes: torchrun --nproc-per-node 2 -m kasam reproduce kara
"""

import argparse
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import torch

from kasam import environment
from kasam.cli import options
from kasam.data import DATASETS
from kasam.experiments.autoencoder.cells import PUBLISHED, TABLES, Cell, Settings
from kasam.experiments.autoencoder.processes import joined
from kasam.experiments.autoencoder.run import time_epochs, train_cells
from kasam.experiments.autoencoder.tables import format_tables
from kasam.experiments.storage import write_json
from kasam.models.kara import DECODERS, ENCODERS
from kasam_ops.grid import whole_number
from kasam_ops.spec import MAX_ORDER

QUICK = Settings(epochs=2, batch_size=128, images=4096)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, factor = options.positive_int, options.non_negative_float
    add = parser.add_argument
    for name in DATASETS:
        text = "with the IDX files (default: download)"
        add(f"--{name}", dest=name, type=Path, metavar="FOLDER", help=text)
    add("--quick", action="store_true", help="2 epochs on 4096 images, in batches of 128")
    add(
        "--validation",
        action="store_true",
        help="hold out the last sixth of the training images, and score on them, not the test set",
    )
    add(
        "--baseline",
        choices=("compiled", "eager", "none"),
        help="how to time the dense basis (default: compiled, or eager with --quick)",
    )
    add("--device", type=options.device, default="cpu", help="(default: cpu)")
    add("--output", type=Path, help="folder (default: results/kara, plus any changed settings)")

    text = "Each option takes one value or more, and every combination is trained."
    add = parser.add_argument_group("cells", text).add_argument
    add(
        "--table", nargs="+", choices=["1", *TABLES], help="whole tables; the rest then filter them"
    )
    add(
        "--dataset",
        nargs="+",
        choices=DATASETS,
        help="(default: those with a folder; without one, mnist, or both for --table)",
    )
    add("--encoder", nargs="+", choices=ENCODERS, help=f"(default: {Cell().encoder})")
    add("--decoder", nargs="+", choices=DECODERS, help=f"(default: {Cell().decoder})")
    add("--latent", nargs="+", type=count, help=f"dimensions (default: {Cell().latent})")
    add("--sparsity", nargs="+", type=factor, help=f"lambda (default: {Cell().sparsity})")

    add = parser.add_argument_group("settings", "All cells in a folder share these.").add_argument
    kinds: dict[str, dict[str, Any]] = {
        "epochs": {"type": count},
        "batch_size": {"type": count},
        "learning_rate": {"type": options.positive_float},
        "encoder_widths": {"type": count, "nargs": "+", "metavar": "N"},
        "decoder_widths": {"type": count, "nargs": "+", "metavar": "N"},
        "grid_size": {"type": count},
        "spline_order": {"type": int, "choices": range(MAX_ORDER + 1)},
        "output_gain": {"type": options.positive_float},
        "mu": {"type": factor, "nargs": 4},
        "seed": {"type": int},
    }
    for name, keywords in kinds.items():
        default = getattr(Settings, name)
        text = f"(default: {'set by the model' if default is None else _spell(default, ' ')})"
        add(f"--{name.replace('_', '-')}", help=text, **keywords)


def run(args: argparse.Namespace) -> int:
    try:  # before the training, not after it
        from kasam.experiments.autoencoder.figures import write_figures
    except ImportError as error:
        raise ImportError(f"{error}; install kasam's 'reproduce' extra") from error

    settings, name = _settings(args)
    path = args.output or Path("results", name)
    cells = _cells(args)
    sources = {cell.dataset: getattr(args, cell.dataset) for cell in cells}
    with joined(args.device) as processes:
        folder, splits = train_cells(path, settings, cells, sources, processes)
    if processes.rank:
        return 0

    results = folder.results()
    report = {
        "settings": dataclasses.asdict(settings),
        "environment": environment.versions() | environment.hardware(processes.device),
        "cells": [record | {"published": PUBLISHED.get(cell)} for cell, record in results.items()],
    }
    if "epoch_seconds" in folder.store:  # from an earlier command
        report["epoch_seconds"] = folder.store["epoch_seconds"]
    write_json(path / "results.json", report, indent=1)
    # Each data set's default model, or failing that the first one asked for.
    shown = {cell.dataset: cell for cell in reversed([*cells, *results])}
    shown |= {name: Cell(name) for name in DATASETS if Cell(name) in results}
    drawn = [shown[name] for name in DATASETS if name in shown]
    write_figures(path, {cell: folder.load(cell, "pictures") for cell in drawn})
    for table in format_tables(results):
        print(f"\n{table}")
    if settings.validation:
        print("\nScored on held-out training images. The published values are for the test set.")
    else:
        print("\nScored on the test set.")
    if args.quick:
        print("This was a quick run, too short to reach the published values.")
    print(f"results.json, the figures and the models are in {path}", flush=True)

    baseline = args.baseline or ("eager" if args.quick else "compiled")
    timed = next((cell for cell in (*drawn, *cells) if cell in cells and cell.has_splines), None)
    if timed is not None and baseline != "none":
        device = processes.device
        seconds = time_epochs(
            timed, splits[timed.dataset], settings, device, baseline == "compiled"
        )
        ours, theirs = seconds["kasam"], seconds["dense"]
        report["epoch_seconds"] = {"cell": timed._asdict(), "baseline": baseline, **seconds}
        folder.store["epoch_seconds"] = report["epoch_seconds"]
        write_json(path / "results.json", report, indent=1)
        print(f"\nTime per epoch of {timed.name} on {device}, threads: {torch.get_num_threads()}")
        print(f"kasam {ours:.2f} s, dense {baseline} {theirs:.2f} s ({theirs / ours:.1f}x)")
    return 0


def _settings(args: argparse.Namespace) -> tuple[Settings, str]:
    """The settings, and a folder's name that tells them apart."""
    base = dataclasses.replace(QUICK if args.quick else Settings(), validation=args.validation)
    name = f"kara{'-quick' * args.quick}{'-validation' * args.validation}"
    changed: dict[str, Any] = {}
    for field, default in dataclasses.asdict(base).items():
        given = getattr(args, field, None)
        value = tuple(given) if isinstance(given, list) else given
        if value not in (None, default):
            changed[field] = value
            name += f"-{field}{_spell(value, '_')}"
    settings = dataclasses.replace(base, **changed)
    whole_number("--seed", settings.seed, 0, 2**63 - 1)
    whole_number("--batch-size", settings.batch_size, 2)
    return settings, name


def _spell(value: object, between: str) -> str:
    return between.join(map(str, value)) if isinstance(value, tuple) else str(value)


def _cells(args: argparse.Namespace) -> list[Cell]:
    chosen = {field: getattr(args, field) for field in Cell._fields}
    chosen["dataset"] = args.dataset or [name for name in DATASETS if getattr(args, name)]
    if args.table:
        cells = [
            cell
            for name, table in TABLES.items()
            for cell in table
            if name.startswith(tuple(args.table))
            and all(getattr(cell, field) in values for field, values in chosen.items() if values)
        ]
        if not cells:
            raise ValueError(f"no cell of table {' or '.join(args.table)} fits the other options")
    else:
        axes = [values or [getattr(Cell(), field)] for field, values in chosen.items()]
        cells = [Cell(*each) for each in itertools.product(*axes)]
    return list(dict.fromkeys(cells))
