import copy
import pickle

import pytest
import torch
from torch import nn

import kasam
from tool_cases import (
    Twice,
    assert_unchanged,
    build,
    every_model,
    layers_of,
    snapshot,
    stack,
    train,
)


def median_strength(model):
    return float(
        torch.cat([each.flatten() for each in kasam.edge_strengths(model).values()]).median()
    )


def assert_zero_where_masked(model):
    for layer, strengths in zip(
        layers_of(model), kasam.edge_strengths(model).values(), strict=True
    ):
        kept = torch.ones_like(strengths).bool() if layer.edge_mask is None else layer.edge_mask
        assert torch.equal(strengths > 0, kept)


@torch.no_grad()
def cut(layer, inputs=slice(None), outputs=slice(None)):
    layer.spline_weight[inputs, :, outputs] = 0
    layer.base_weight[outputs, inputs] = 0


@every_model
def test_weak_edges_go_and_the_others_stay(kind):
    model, _ = build(kind)
    before, threshold = kasam.edge_strengths(model), median_strength(model)
    result = kasam.prune(model, threshold)
    expected = {name: each * (each >= threshold) for name, each in before.items()}
    torch.testing.assert_close(kasam.edge_strengths(model), expected)
    assert result.edges_before == sum(each.numel() for each in before.values())
    assert result.edges_after == sum(each.count_nonzero() for each in expected.values())


@every_model
def test_edges_stay_at_zero_despite_older_momentum_and_the_other_tools(kind):
    model, x = build(kind)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer, x)
    assert kasam.prune(model, median_strength(model)).edges_after > 0
    kasam.refine(model, optimizer=optimizer)
    kasam.fit_range(model, x)
    losses = train(model, optimizer, x)
    assert losses[-1] < losses[0]
    assert_zero_where_masked(model)


@pytest.mark.parametrize(
    "make", [lambda each: kasam.optim.LazyAdam(each), lambda each: torch.optim.SGD(each, 0.1, 0.9)]
)
def test_sparse_gradients_stay_sparse(make):
    model, x = build("linear", sparse=True)
    optimizer = make(model.parameters())
    train(model, optimizer, x)
    kasam.prune(model, median_strength(model))
    train(model, optimizer, x)
    assert model.spline_weight.grad.is_sparse
    assert_zero_where_masked(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_stays_pruned(clone):
    model, x = build("linear")
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, x)
    kasam.prune(model, median_strength(model))
    model, optimizer = clone((model, optimizer))
    train(model, optimizer, x)
    assert_zero_where_masked(model)


@pytest.mark.parametrize("how", ["eager", "func", "compile"])
def test_the_gradient_is_the_unpruned_one_masked(how):
    model, x = build("linear")
    kasam.prune(model, median_strength(model))
    free = copy.deepcopy(model)
    free.set_edge_mask(None)
    free(x).square().sum().backward()
    weights = dict(model.named_parameters())
    if how == "func":
        call = torch.func.functional_call
        found = torch.func.grad(lambda each: call(model, each, x).square().sum())(weights)
    else:
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if how != "eager" else model
        found = torch.autograd.grad(run(x).square().sum(), weights.values())
        found = dict(zip(weights, found, strict=True))
    mask = model.edge_mask
    torch.testing.assert_close(found["spline_weight"], free.spline_weight.grad * mask[:, None])
    torch.testing.assert_close(found["base_weight"], free.base_weight.grad * mask.t())


def test_a_compiled_model_stays_pruned_through_adamw():
    model, x = build("linear")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(compiled, optimizer, x)
    kasam.prune(compiled, median_strength(model))
    train(compiled, optimizer, x)
    assert_zero_where_masked(model)


def test_autocast_keeps_no_copy_of_the_unpruned_weights():
    layer, x = kasam.SplineLinear(3, 4, base_activation=nn.Tanh), torch.randn(9, 3)
    with torch.autocast("cpu"):
        kasam.prune(layer, 1e9, x)
        assert not layer(x).any()


def test_the_data_decides_when_given():
    layer = kasam.SplineLinear(2, 1, base_activation=nn.Identity)
    layer.spline_weight.data.zero_()
    layer.base_weight.data.copy_(torch.tensor([[0.001, 1.0]]))
    kasam.prune(layer, 0.1, torch.tensor([[1000.0, 0.001]]))
    assert layer.edge_mask.tolist() == [[True], [False]]


def test_dead_units_go_and_the_function_stays():
    model, x = stack(3, 5, 4, 2), torch.randn(40, 3).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer, x)
    cut(model[0], outputs=1)  # a constant, which is all that unit 0 of the next layer gets
    cut(model[1], inputs=[0, 2, 3, 4], outputs=0)
    cut(model[2], inputs=3)  # unread, and the only reader of unit 4 of the layer before
    cut(model[1], inputs=4, outputs=slice(3))
    expected = model(x)
    result = kasam.prune(model, 1e-9, optimizer=optimizer)
    assert result.kept_units == {"0": [0, 2, 3], "1": [1, 2]}
    assert [(each.in_features, each.out_features) for each in model] == [(3, 3), (3, 2), (2, 2)]
    assert result.edges_after == 9 + 6 + 4
    torch.testing.assert_close(model(x), expected)
    losses = train(model, optimizer, x)
    assert losses[-1] < losses[0]
    model[1].reset_parameters()


def test_a_constant_unit_stays_when_no_bias_can_take_it_over():
    model, x = stack(2, 3, 1, bias=False), torch.randn(9, 2).double()
    cut(model[0], outputs=1)
    cut(model[1], inputs=2)
    expected = model(x)
    assert kasam.prune(model, 1e-9).kept_units == {"0": [0, 1]}
    torch.testing.assert_close(model(x), expected)


def test_pruning_everything_leaves_one_unit():
    model = stack(2, 3, 1)
    assert kasam.prune(model, 1e9).edges_after == 0
    assert model[0].out_features == 1
    assert torch.equal(model(torch.randn(1, 2).double())[0], model[1].bias)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: nn.Sequential(a, b, a),
        lambda a, b: nn.Sequential(a, b, Twice(b)),
        lambda a, b: nn.Sequential(a, nn.LayerNorm(3).double(), b),
    ],
)
def test_units_stay_where_something_else_reads_them(arrange):
    first, second = stack(3, 3, 3)
    model, x = arrange(first, second), torch.randn(9, 3).double()
    cut(second, inputs=0)
    expected = model(x)
    assert kasam.prune(model, 1e-9).kept_units == {}
    torch.testing.assert_close(model(x), expected)


def test_tied_layers_keep_what_either_needs():
    model = stack(2, 2, 2)
    cut(model[0])
    model[1].base_weight.data[0, 0] = 0
    model[1].spline_weight = model[0].spline_weight
    kasam.prune(model, 1e-9)
    assert model[0].edge_mask.tolist() == model[1].edge_mask.tolist() == [[0, 1], [1, 1]]


def test_a_refusal_changes_nothing():
    model = stack(2, 2, 1)
    model[1].base_weight.data[0, 0] = torch.nan
    before = snapshot(model)
    for threshold, message in [(-1, "threshold"), (torch.nan, "threshold"), (9, "'1' has NaN")]:
        with pytest.raises(ValueError, match=message):
            kasam.prune(model, threshold)
        assert_unchanged(model, before)
