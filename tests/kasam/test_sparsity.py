import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import kasam
from tool_cases import build, every_model, layers_of, stack


@every_model
def test_the_value_is_the_papers(kind):
    model, _ = build(kind)
    expected = 0
    for layer in layers_of(model):
        bases = -1 if kind == "activation" else -2
        norms = np.abs(layer.spline_weight.detach().numpy()).mean(bases).ravel()
        expected += 0.3 * norms.sum() + 2 * stats.entropy(norms)
    assert kasam.sparsity_loss(model, 0.3, 2).item() == pytest.approx(expected, rel=1e-12)


def test_two_derivatives_match_finite_differences():
    model = stack(2, 2, 1, grid_size=1)
    weights = [layer.spline_weight for layer in model]
    assert torch.autograd.gradcheck(lambda *_: kasam.sparsity_loss(model, 0.3, 2), weights)
    assert torch.autograd.gradgradcheck(lambda *_: kasam.sparsity_loss(model, 0.3, 2), weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zero_edges_and_vanishing_layers_stay_finite(dtype):
    limits = torch.finfo(dtype)
    for scale in (1, 0, limits.tiny * limits.eps, *(limits.tiny * 4**i for i in range(12))):
        layer = kasam.SplineLinear(3, 2, dtype=dtype)
        with torch.no_grad():
            layer.spline_weight.uniform_(0.5, 1).mul_(scale)[0] = 0
        loss = kasam.sparsity_loss(layer)
        loss.backward()
        assert loss.isfinite()
        assert layer.spline_weight.grad.isfinite().all()
        assert not layer.spline_weight.grad[0].any()
        if scale == 0:
            assert loss == 0


def test_zero_edges_add_no_entropy():
    layer = kasam.SAM(3, 2)
    nn.init.constant_(layer.spline_weight[1:], -1e-20)
    assert kasam.sparsity_loss(layer, l1=0).item() == pytest.approx(math.log(4))


def test_half_weights_are_summed_in_float32():
    layer = kasam.SAM(300, 300, num_basis=4, dtype=torch.float16)
    nn.init.ones_(layer.spline_weight)
    assert kasam.sparsity_loss(layer).item() == pytest.approx(90000 + math.log(90000))


def test_a_nan_weight_shows():
    layer = kasam.SAM(2, 2)
    nn.init.constant_(layer.spline_weight[0, 0], math.nan)
    assert kasam.sparsity_loss(layer).isnan()


def test_a_shared_weight_counts_once_and_other_modules_not_at_all():
    first, second = stack(2, 2, 2)
    second.spline_weight = first.spline_weight
    model = nn.Sequential(first, nn.Linear(2, 2), second, first)
    assert kasam.sparsity_loss(model) == kasam.sparsity_loss(first)
    assert kasam.sparsity_loss(model[1]) == 0


def test_it_compiles_without_a_graph_break():
    model = stack(2, 3, 1)
    compiled = torch.compile(kasam.sparsity_loss, fullgraph=True, backend="eager")
    assert compiled(model) == kasam.sparsity_loss(model)


@pytest.mark.parametrize("name", ["l1", "entropy"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf])
def test_a_bad_factor_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        kasam.sparsity_loss(kasam.SAM(1), **{name: value})
