"""Statistics over the trials, in the form that results.json holds."""

import itertools
from typing import Any

import numpy as np
from scipy import stats

from kasam.experiments.continual.methods import BEST, MODELS, REHEARSING, Outcome
from kasam.experiments.continual.published import PUBLISHED, agrees
from kasam.experiments.continual.run import Rows

TASKS = ("task1", "task2")
SCORES = (*TASKS, "inside", "outside")


def summarize(experiment: str, rows: Rows) -> dict[str, Any]:
    """Each row's scores beside the published ones, and Welch's t-test between the models."""
    summary = {}
    for label, outcomes in rows.items():
        trials = zip(*map(_scores, outcomes), strict=True)
        row = {score: _statistics(list(each)) for score, each in zip(SCORES, trials, strict=True)}
        for task, (mean, std) in PUBLISHED[experiment].get(label, {}).items():
            row[task]["published"] = {"mean": mean, "std": std}
            row[task]["agrees"] = agrees(row[task]["mean"], mean, std)
        summary[label] = row

    def compare(first: str, second: str, tasks: tuple[str, ...]) -> dict[str, Any]:
        return {"rows": [first, second]} | {
            task: _welch(summary[first][task]["trials"], summary[second][task]["trials"])
            for task in tasks
        }

    welch = [compare(*pair, TASKS) for pair in itertools.combinations(MODELS, 2)]
    # These two share their model of task 1.
    return {"rows": summary, "welch_p": [*welch, compare(REHEARSING, BEST, ("task2",))]}


def _scores(outcome: Outcome) -> tuple[float, ...]:
    last = (outcome["task1"]["test"][-1], outcome["task2"]["test"][-1])
    return (*last, outcome["inside"], outcome["outside"])


def _statistics(trials: list[float]) -> dict[str, Any]:
    std = float(np.std(trials, ddof=1)) if len(trials) > 1 else None
    return {"mean": float(np.mean(trials)), "std": std, "trials": trials}


def _welch(first: list[float], second: list[float]) -> float | None:
    if len(first) < 2:
        return None
    return float(stats.ttest_ind(first, second, equal_var=False).pvalue)
