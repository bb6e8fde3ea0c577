import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import kasam
from kasam_ops.spec import EXTRAPOLATIONS
from tool_cases import (
    Twice,
    assert_unchanged,
    build,
    every_model,
    randomized,
    snapshot,
    stack,
    train,
)


@every_model
@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("order", range(6))
def test_the_function_stays_inside_and_outside_the_range(kind, extrapolation, order):
    model, x = build(kind, extrapolation=extrapolation, spline_order=order)
    x = 3 * x
    expected = model(x)
    for factor in (2, 3, 2):
        kasam.refine(model, factor)
        torch.testing.assert_close(model(x), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("num_basis", [(4, 8, 16, 32), (7, 11, 19), (5,), (4, 4)])
@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
def test_every_density_gets_cells_a_factor_narrower(num_basis, extrapolation):
    ends = torch.tensor([-1.0, 10.0]), torch.tensor([0.5, 10.1])
    sam = kasam.SAM(2, num_basis=num_basis, grid_range=ends, extrapolation=extrapolation)
    randomized(sam.double())
    x = ends[0] + (ends[1] - ends[0]) * torch.linspace(-4, 5, 999).double().unsqueeze(1)

    def widths():
        return sam.grid.diff(dim=0) / torch.tensor(sam.grid_size).view(-1, 1)

    expected, before = sam(x), widths()
    kasam.refine(sam, 3)
    torch.testing.assert_close(widths(), before / 3)
    torch.testing.assert_close(sam(x), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("order", range(6))
def test_a_periodic_spline_with_fewer_cells_than_its_order(order):
    model, x = build("linear", grid_size=1, extrapolation="periodic", spline_order=order)
    expected = model(x)
    kasam.refine(model, 2)
    kasam.refine(model, 5)
    torch.testing.assert_close(model(x), expected)


def test_fading_tails_do_not_grow_with_each_refinement():
    twice, once = kasam.SplineLinear(1, 1), kasam.SplineLinear(1, 1)
    kasam.refine(twice)
    assert twice.grid_size == 16
    kasam.refine(twice)
    kasam.refine(once, 4)
    assert twice.grid_size == once.grid_size == 38
    torch.testing.assert_close(twice.grid, once.grid)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 5e-6), (torch.bfloat16, 3e-2)])
def test_narrow_dtypes(dtype, error):
    model, x = build("linear", dtype=dtype)
    expected = model(x)
    kasam.refine(model, 4)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=error)


def test_shared_layers_and_tied_weights_are_refined_once():
    tied = stack(3, 3, 3)
    tied[1].spline_weight = tied[0].spline_weight
    model, x = nn.Sequential(Twice(stack(3, 3)[0]), tied), torch.randn(50, 3).double()
    expected = model(x)
    kasam.refine(model)
    torch.testing.assert_close(model(x), expected)
    assert tied[1].spline_weight is tied[0].spline_weight
    assert model[0].layer.grid_size == tied[1].grid_size == 16


@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (lambda weights: torch.optim.Adam(weights, 0.01, amsgrad=True), False),
        (lambda weights: torch.optim.AdamW(weights, 0.01, fused=True), False),
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), False),
        (lambda weights: torch.optim.Adafactor(weights, 0.05), False),
        (lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=2), False),
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), True),
        (lambda weights: torch.optim.Adagrad(weights, 0.05), True),
        (lambda weights: torch.optim.SparseAdam(list(weights), 0.01), True),
        (lambda weights: kasam.optim.LazyAdam(weights, 0.01), True),
    ],
)
def test_training_goes_on_with_the_same_optimizer(make, sparse):
    model, x = build("sam", sparse=sparse, extrapolation="fade")
    optimizer = make(model.parameters())
    before = train(model, optimizer, x)
    live_graph = model(x)
    kasam.refine(model, optimizer=optimizer)
    torch.testing.assert_close(model(x), live_graph)
    after = train(model, optimizer, x)
    assert after[-1] < after[0] < before[0]
    assert model.spline_weight.grad.is_sparse == sparse


@pytest.mark.parametrize("how", ["refine", "load", "prune"])
@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
        lambda weights: torch.optim.Adagrad(weights, 0.02),
        lambda weights: torch.optim.Adafactor(weights, 0.02),
        lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=2),
    ],
    ids=["Adam", "SGD", "Adagrad", "Adafactor", "LBFGS"],
)
def test_an_optimizer_that_was_not_told_starts_its_state_anew(make, how):
    model, x = stack(3, 4, 2), torch.randn(50, 3).double()
    optimizer = make(model.parameters())
    train(model, optimizer, x)
    if how == "prune":
        model[1].spline_weight.data[0] = model[1].base_weight.data[:, 0] = 0
        assert kasam.prune(model, 1e-9).kept_units
    else:
        finer = model if how == "refine" else stack(3, 4, 2)
        kasam.refine(finer)
        model.load_state_dict(finer.state_dict())
    twin = copy.deepcopy(model)
    train(twin, make(twin.parameters()), x, 1)
    train(model, optimizer, x, 1)
    for layer, expected in zip(model, twin, strict=True):
        torch.testing.assert_close(layer.spline_weight, expected.spline_weight)


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_schedule_goes_on_and_states_from_before_and_after_reload(make):
    model, x = build("kasam")
    optimizer = make(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer, x)
    coarse = model.state_dict(), optimizer.state_dict()
    kasam.refine(model, optimizer=optimizer)
    schedule.step()
    fine = model.state_dict(), optimizer.state_dict()
    for (weights, state), rate in ((coarse, 0.01), (fine, 0.005)):
        fresh, _ = build("kasam")
        resumed = make(fresh.parameters())
        resumed.load_state_dict(copy.deepcopy(state))
        fresh.load_state_dict(weights)
        losses = train(fresh, resumed, x)
        assert resumed.param_groups[0]["lr"] == rate
        assert [int(each["step"]) for each in resumed.state.values()] == [6, 6]
    assert train(model, optimizer, x) == losses


def test_momentum_keeps_moving_the_function_the_same_way():
    outputs = []
    for factor in (1, 2):
        torch.manual_seed(0)
        model, x = build("linear")
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        train(model, optimizer, x)
        kasam.refine(model, factor, [optimizer])
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        outputs.append(model(x))
    torch.testing.assert_close(*outputs)


def test_a_frozen_weight_stays_frozen_and_inference_mode_leaves_no_mark():
    model, x = stack(2, 2, 1), torch.randn(4, 2).double()
    model[0].spline_weight.requires_grad_(False)
    with torch.inference_mode():
        kasam.refine(model)
    train(model, torch.optim.SGD(model.parameters(), 0.1), x)
    assert model[0].spline_weight.grad is None
    assert model[1].spline_weight.grad.any()


def test_a_refusal_changes_nothing():
    model = nn.Sequential(kasam.SplineLinear(1, 1), kasam.SAM(1, num_basis=2**20))
    before = snapshot(model)
    for arguments, error, message in [
        ((32,), ValueError, "layer '1': factor 32 would need"),
        ((0,), ValueError, "factor must be at least 1"),
        ((1.5,), TypeError, "factor must be an integer"),
        ((2, "adam"), TypeError, "optimizer must be"),
    ]:
        with pytest.raises(error, match=message):
            kasam.refine(model, *arguments)
        assert_unchanged(model, before)
    parametrize.register_parametrization(model[1], "spline_weight", nn.Identity())
    with pytest.raises(ValueError, match="layer '1' has a parametrized weight"):
        kasam.refine(model)
    with pytest.raises(ValueError, match="Linear has no spline layer"):
        kasam.refine(nn.Linear(1, 1))


def test_the_example_gains_about_sixteen_times_a_doubling(capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples/refine.py", run_name="__main__")
    gains = [float(line.split()[-1][:-1]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(gains) >= 4
    assert all(12 < gain < 28 for gain in gains)
