"""Checkpoints of models that the tools have changed."""

import io

import pytest
import safetensors.torch
import torch

import kasam
from tool_cases import assert_unchanged, build, every_model, snapshot, stack, train


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def shrunken():
    model = stack(3, 6, 5, 2)
    kasam.refine(model)
    for _ in range(2):
        model[1].spline_weight.data[0] = model[1].base_weight.data[:, 0] = 0
        model[2].spline_weight.data[1] = model[2].base_weight.data[:, 1] = 0
        kasam.prune(model, 0.1)
    assert model[1].in_features <= 4 and model[1].out_features <= 3
    return model


@every_model
def test_a_changed_checkpoint_loads_into_a_new_model_and_back(kind):
    model, x = build(kind)
    original, first = saved(model), model(x)
    kasam.fit_range(model, x)
    kasam.refine(model, 3)
    kasam.prune(model, float(next(iter(kasam.edge_strengths(model).values())).median()))
    fresh, _ = build(kind)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved(model))))
    assert torch.equal(fresh(x), model(x))
    assert_unchanged(fresh, saved(model))
    fresh.load_state_dict(original)
    assert_unchanged(fresh, original)
    assert torch.equal(fresh(x), first)


@pytest.mark.parametrize("how", ["plain", "assign", "to_empty", "small"])
def test_removed_units(how):
    model, x = shrunken(), torch.randn(9, 3).double()
    widths = (3, *(each.out_features for each in model)) if how == "small" else (3, 6, 5, 2)
    fresh = stack(*widths, device="meta" if how in ("assign", "to_empty") else "cpu")
    if how == "to_empty":
        fresh.to_empty(device="cpu")
    fresh.load_state_dict(saved(model), assign=how == "assign")
    assert torch.equal(fresh(x), model(x))
    assert repr(fresh) == repr(model)


def test_a_state_dict_taken_before_refining_is_still_the_coarse_model():
    model, x = build("linear")
    coarse, expected = model.state_dict(), model(x)
    kasam.refine(model)
    model.load_state_dict(coarse)
    assert model.grid_size == 5 and torch.equal(model(x), expected)


def test_a_shrunken_model_grows_back():
    model, whole, x = shrunken(), stack(3, 6, 5, 2), torch.randn(9, 3).double()
    model.load_state_dict(saved(whole))
    assert torch.equal(model(x), whole(x))
    assert_unchanged(model, saved(whole))


def test_training_resumes_with_an_optimizer_built_before_loading():
    model, fresh, x = shrunken(), stack(3, 6, 5, 2), torch.randn(9, 3).double()
    optimizer, resumed = (torch.optim.Adam(each.parameters()) for each in (model, fresh))
    train(model, optimizer, x)
    fresh.load_state_dict(saved(model))
    resumed.load_state_dict(saved(optimizer))
    assert train(fresh, resumed, x) == train(model, optimizer, x)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: kasam.SplineLinear(3, 4, grid_size=6, spline_order=2), "spline_order=2"),
        (lambda: kasam.SplineLinear(3, 4, extrapolation="linear"), "'linear'"),
        (lambda: kasam.SplineLinear(2, 4, grid_size=9), "other sizes differ too"),
        (lambda: kasam.SplineLinear(3, 4, grid_size=9, bias=False), None),
    ],
)
def test_another_kind_of_layer_is_refused(other, message):
    layer = kasam.SplineLinear(3, 4)
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=message or "bias"):
        layer.load_state_dict(other().state_dict())
    if message:
        assert_unchanged(layer, before)


def test_a_narrower_layer_that_was_never_pruned_is_refused():
    with pytest.raises(RuntimeError, match="size mismatch"):
        kasam.SplineLinear(3, 4).load_state_dict(kasam.SplineLinear(3, 2).state_dict())
