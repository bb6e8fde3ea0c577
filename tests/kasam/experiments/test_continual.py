import math

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from kasam.experiments.continual import methods
from kasam.experiments.continual.ann import ANN, bump
from kasam.experiments.continual.published import PUBLISHED, agrees
from kasam.experiments.continual.stratification import fit_sine
from kasam.experiments.continual.tasks import NOISE_MAE, Data, Settings, Trial, in_patch, target

CPU = torch.device("cpu")


def run(model, experiment, numbers, settings):
    trials = [Trial(settings, experiment, number, model, CPU) for number in numbers]
    return methods.run_trials(model, trials, lambda epochs: None)


def test_the_bump_is_the_cubic_b_spline():
    x = torch.linspace(-1, 5, 61, dtype=torch.float64, requires_grad=True)
    oracle = BSpline.basis_element(np.arange(5), extrapolate=False)
    y = bump(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    for order, values in enumerate([y.detach(), slope]):
        np.testing.assert_allclose(values, np.nan_to_num(oracle(x.detach(), order)), atol=1e-12)


def test_the_ann_has_the_papers_layers():
    weights = 2 * 120 + 120 * 3 + 120 + 3 + 3 * 180 + 180
    assert sum(parameter.numel() for parameter in ANN().parameters()) == weights + 120 + 180


@pytest.mark.parametrize(
    ("experiment", "centre", "corner"),
    [("A", 2, 1 / math.e), ("B", 2, 2 * math.sin(5) ** 2), ("C", 2, 1 + math.cos(10) ** 2)],
)
def test_the_targets(experiment, centre, corner):
    x = torch.tensor([[0.5, 0.5], [0.0, 0.0]])
    assert target(experiment, 1, x).flatten().tolist() == pytest.approx([centre, corner])
    assert target(experiment, 2, x).flatten().tolist() == pytest.approx([0, corner])


def test_a_trials_data():
    trial = Trial(Settings(), "B", 0, "SAM", CPU)
    assert in_patch(trial.train2.x).all()
    assert trial.train2.y.abs().mean() == pytest.approx(NOISE_MAE, rel=0.03)
    assert len(trial.test_outside.x) == pytest.approx(9900, abs=40)
    assert torch.equal(trial.train1.y, Trial(Settings(), "B", 0, "ANN", CPU).train1.y)
    assert not torch.equal(trial.train1.x, Trial(Settings(), "B", 1, "SAM", CPU).train1.x)
    assert not torch.equal(trial.train1.x, Trial(Settings(seed=1), "B", 0, "SAM", CPU).train1.x)


def test_a_trial_does_not_depend_on_its_group():
    settings = Settings(points=300, task1_epochs=1, task2_epochs=1)
    (alone,), (_, grouped) = (run("KASAM+PR", "C", group, settings) for group in ([2], [1, 2]))
    for label, outcome in alone.items():
        assert outcome["inside"] == pytest.approx(grouped[label]["inside"], rel=1e-4)


def test_sam_gives_its_row_of_table_1():
    (rows,) = run("SAM", "A", [0], Settings(task1_epochs=40))  # it has converged by then
    for task, published in PUBLISHED["A"]["SAM"].items():
        assert agrees(rows["SAM"][task]["test"][-1], *published)
    old, new = torch.tensor(rows["SAM"]["pictures"]).view(2, 100, 100)
    change = (new - old).abs()
    assert change[:30, :30].max() < 0.01
    assert min(change[50].min(), change[:, 50].min()) > 0.8


def test_the_best_recipe_learns_the_patch_and_keeps_the_rest_without_the_old_data():
    class Perfect(torch.nn.Module):
        def forward(self, x):
            return target("C", 1, x)

    trial = Trial(Settings(), "C", 0, "KASAM+PR", CPU)
    del trial.train1, trial.test1
    recipe = methods.RECIPES[methods.BEST]
    (model,), (curve,) = methods.follow(recipe, [trial], [Perfect()], lambda epochs: None)
    assert curve["test"][0] > 0.053
    assert curve["test"][-1] < NOISE_MAE + 0.002
    assert methods.mean_error(model, trial.test_inside) < 0.06


@pytest.mark.parametrize("label", methods.RECIPES)
def test_our_recipes_learn_from_task_2s_training_data_alone(label):
    def weights(*spoiled):
        trial = Trial(Settings(points=300, task2_epochs=2), "A", 0, "KASAM+PR", CPU)
        for name in spoiled:
            setattr(trial, name, Data(*(part / 2 + 0.1 for part in getattr(trial, name))))
        old = trial.build(methods.MODELS["KASAM+PR"])
        (model,), _ = methods.follow(methods.RECIPES[label], [trial], [old], lambda epochs: None)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    others = ("train1", "test1", "test2", "test_inside", "test_outside")
    assert torch.equal(weights(*others), weights())
    assert not torch.equal(weights("train2"), weights())


def test_a_dense_spline_learns_its_points_and_stays_zero_between_them():
    x, y, (coarse, dense) = fit_sine([8, 1024], seed=0)
    line = torch.linspace(0, 1, 1000).unsqueeze(1)
    assert (coarse(line) - torch.sin(2 * math.pi * line)).abs().mean() < 0.05
    assert (dense(x) - y).abs().max() < 0.01
    assert (dense(line) == 0).float().mean() > 0.8
