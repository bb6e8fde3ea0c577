"""Runs the trials that a folder does not hold yet."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from kasam.experiments.continual.methods import MODELS, Outcome, epochs_per_trial, run_trials
from kasam.experiments.continual.tasks import Settings, Trial
from kasam.experiments.storage import ResultStore
from kasam.experiments.workers import Advance, run_jobs

Rows = dict[str, list[Outcome]]
"""An experiment's rows, each with an outcome for every trial."""

# Enough to hide Python's share of a step, and few enough to leave jobs for a dozen cores.
_CPU_GROUP = 15


def run_experiments(
    folder: Path,
    settings: Settings,
    experiments: Sequence[str],
    trials: int,
    device: torch.device,
    workers: int,
) -> tuple[dict[str, Rows], float]:
    """Each experiment's rows, and the CPU-seconds that their trials took, whenever they ran."""
    # Devices round differently, and the report names one device for all its trials.
    store = ResultStore(folder / "trials", dataclasses.asdict(settings) | {"device": device.type})
    names = {
        (experiment, model): [_name(experiment, model, number) for number in range(trials)]
        for experiment in experiments
        for model in MODELS
    }
    jobs, total, left = [], 0, 0
    # The slowest model goes first, so that the workers finish together.
    for experiment, model in sorted(names, key=lambda pair: pair[1] != "ANN"):
        missing = [i for i, name in enumerate(names[experiment, model]) if name not in store]
        epochs = epochs_per_trial(model, settings.task1_epochs, settings.task2_epochs)
        total, left = total + epochs * trials, left + epochs * len(missing)
        groups = math.ceil(len(missing) / (_CPU_GROUP if device.type == "cpu" else trials))
        jobs += [
            functools.partial(_job, store, settings, experiment, model, missing[i::groups], device)
            for i in range(groups)
        ]
    with tqdm(total=total, initial=total - left, unit="epoch", smoothing=0.02) as bar:
        run_jobs(jobs, workers, bar)

    results: dict[str, Rows] = {experiment: {} for experiment in experiments}
    seconds = 0.0
    for (experiment, _), saved in names.items():
        for record in (store[name] for name in saved):
            seconds += record["cpu_seconds"]
            for label, outcome in record["rows"].items():
                results[experiment].setdefault(label, []).append(outcome)
    return results, seconds


def _name(experiment: str, model: str, number: int) -> str:
    return f"{experiment}-{model}-{number}"


def _job(
    store: ResultStore,
    settings: Settings,
    experiment: str,
    model: str,
    numbers: list[int],
    device: torch.device,
    advance: Advance,
) -> None:
    start = time.process_time()
    trials = [Trial(settings, experiment, number, model, device) for number in numbers]
    results = run_trials(model, trials, advance)
    share = (time.process_time() - start) / len(numbers)
    for number, rows in zip(numbers, results, strict=True):
        store[_name(experiment, model, number)] = {"cpu_seconds": share, "rows": rows}
