"""The rows of the tables: the paper's four models, and other ways to learn task 2."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import nn

from kasam.experiments.continual.ann import ANN
from kasam.experiments.continual.tasks import Data, Trial, pixels
from kasam.experiments.continual.training import Curve, Learners, mean_error
from kasam.experiments.workers import Advance
from kasam.layers.sam import SAM
from kasam.models.correction import LocalCorrection
from kasam.models.kasam import KASAM
from kasam.rehearsal import PseudoRehearsal
from kasam.samplers import AwayFrom, Sampler, UniformSampler

MODELS: dict[str, Callable[[], nn.Module]] = {
    "SAM": functools.partial(SAM, 2, num_basis=32),
    "ANN": ANN,
    "KASAM": functools.partial(KASAM, 2, hidden_features=3),
    "KASAM+PR": functools.partial(KASAM, 2, hidden_features=3),
}
REHEARSING = "KASAM+PR"
CONTROL = "control: task 2 ignored"
BEST = "ours: local correction"


class Recipe(NamedTuple):
    """A way to learn task 2 with fresh rehearsal away from its data, and a decaying rate."""

    corrects: bool  # trains a LocalCorrection in place of the model itself
    rho: float
    lr: float


# These start from KASAM+PR's model of task 1, and take as many steps as it does.
RECIPES = {
    "ours: fresh rehearsal": Recipe(corrects=False, rho=0.1, lr=0.02),
    BEST: Recipe(corrects=True, rho=0.9, lr=0.01),
}


class Outcome(TypedDict):
    """One row's results in one trial."""

    task1: Curve
    task2: Curve
    inside: float  # task 2's test error in the patch
    outside: float
    pictures: NotRequired[list[list[float]]]  # the output after each task


def epochs_per_trial(model: str, task1_epochs: int, task2_epochs: int) -> int:
    return task1_epochs + task2_epochs * (1 + len(RECIPES) * (model == REHEARSING))


def run_trials(name: str, trials: Sequence[Trial], advance: Advance) -> list[dict[str, Outcome]]:
    """Trains one model for each trial on both tasks, and gives each trial's rows."""
    settings = trials[0].settings
    models = [trial.build(MODELS[name]) for trial in trials]
    learners = Learners(models, settings.batch_size, advance)
    tests = [trial.test1 for trial in trials]
    task1 = learners.fit(
        lambda: [trial.shuffled(trial.train1) for trial in trials], tests, settings.task1_epochs
    )
    old = copy.deepcopy(models)

    data = [trial.train2 for trial in trials]
    if name == REHEARSING:
        data = [
            _mix(_rehearsal(trial, model, _square(trial), 0.5), trial)
            for trial, model in zip(trials, models, strict=True)
        ]

    def next_epoch() -> list[Data]:
        return list(map(Trial.shuffled, trials, data))

    tests = [trial.test2 for trial in trials]
    rows = {name: (learners.models, learners.fit(next_epoch, tests, settings.task2_epochs))}
    if name == REHEARSING:
        untrained = Learners(old, settings.batch_size, advance)
        rows[CONTROL] = old, untrained.fit(lambda: [each.train2 for each in trials], tests, 0)
        for label, recipe in RECIPES.items():
            rows[label] = follow(recipe, trials, old, advance)
    return [
        {
            label: _outcome(trial, old[index], new[index], task1[index], task2[index])
            for label, (new, task2) in rows.items()
        }
        for index, trial in enumerate(trials)
    ]


def follow(
    recipe: Recipe, trials: Sequence[Trial], old: Sequence[nn.Module], advance: Advance
) -> tuple[Sequence[nn.Module], list[Curve]]:
    """New models that have learned task 2 from its training data and the `old` models alone."""
    models, rehearsals = [], []
    for trial, before in zip(trials, old, strict=True):
        x = trial.train2.x
        if recipe.corrects:
            model = trial.build(functools.partial(LocalCorrection, before, x))
            assert isinstance(model, LocalCorrection)
            sampler: Sampler = UniformSampler(2, *model.support, generator=trial.generator)
        else:
            model, sampler = copy.deepcopy(before), _square(trial)
        models.append(model)
        rehearsals.append(_rehearsal(trial, before, AwayFrom(sampler, x), recipe.rho))

    def next_epoch() -> list[Data]:
        # A new mix for each epoch uses no sample twice.
        return list(map(_mix, rehearsals, trials))

    settings = trials[0].settings
    learners = Learners(models, settings.batch_size, advance, recipe.lr)
    tests = [trial.test2 for trial in trials]
    return models, learners.fit(next_epoch, tests, settings.task2_epochs, decay=True)


def _square(trial: Trial) -> Sampler:
    return UniformSampler(2, generator=trial.generator)


def _rehearsal(trial: Trial, model: nn.Module, sampler: Sampler, rho: float) -> PseudoRehearsal:
    return PseudoRehearsal(model, sampler, rho, generator=trial.generator)


def _mix(rehearsal: PseudoRehearsal, trial: Trial) -> Data:
    return Data(*rehearsal.mix(*trial.train2))


@torch.no_grad()
def _outcome(trial: Trial, old: nn.Module, new: nn.Module, task1: Curve, task2: Curve) -> Outcome:
    inside, outside = mean_error(new, trial.test_inside), mean_error(new, trial.test_outside)
    outcome = Outcome(task1=task1, task2=task2, inside=inside, outside=outside)
    if trial.number == 0:
        outputs = torch.stack([model(pixels().to(trial.device)) for model in (old, new)])
        outcome["pictures"] = outputs.cpu().double().round(decimals=4).flatten(1).tolist()
    return outcome
