"""Precision, autograd's modes, and the ways to wrap or freeze a parameter."""

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import kasam
from kasam_ops import kernels
from public_layers import (
    assert_close,
    for_every_layer,
    loss_of,
    reference_results,
    training_results,
)

for_half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def spline_layers(module):
    return [each for each in module.modules() if isinstance(each, kasam.SplineLayer)]


@for_every_layer
@for_half_dtypes
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast(layer, dtype, half_input):
    module = layer.build(torch.float32)
    x = layer.batch(dtype=dtype if half_input else torch.float32)
    module(x.float())
    actual = training_results(module, x, torch.autocast("cpu", dtype)(module))
    assert [each.dtype for each in actual[:3]] == [dtype, x.dtype, torch.float32]
    assert_close(actual, reference_results(module, x), dtype)


@for_every_layer
@pytest.mark.parametrize("convert", ["half", "bfloat16", "float", "double"])
def test_converted_layers(layer, convert):
    module = getattr(layer.build(), convert)()
    x = getattr(layer.batch(), convert)()
    actual = training_results(module, x)
    assert {each.dtype for each in actual} == {x.dtype}
    assert_close(actual, reference_results(module, x), x.dtype)


@for_every_layer
def test_grad_scaler_skips_a_step_on_nan_and_takes_the_next(layer):
    module, x = layer.build(torch.float32), layer.batch(dtype=torch.float32)
    before = [each.detach().clone() for each in module.parameters()]
    expected = reference_results(module, x)[2:]
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(module(x))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return [old - new for old, new in zip(before, module.parameters(), strict=True)]

    spoiled = x.clone()
    spoiled.view(-1)[0] = torch.nan
    assert not any(change.any() for change in step(spoiled))
    assert scaler.get_scale() == 32
    assert_close(step(x), expected, torch.float16)


@for_every_layer
def test_inference_mode_and_then_training(layer):
    module, x = layer.build(), layer.batch()
    expected = reference_results(module, x)
    with torch.inference_mode():
        assert_close(module(x.clone()), expected[0])
        assert_close(layer.build()(x), expected[0])
    assert_close(training_results(module, x), expected)


@for_every_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, reentrant):
    module, x = layer.build(), layer.batch().requires_grad_()
    y = checkpoint(module, x, use_reentrant=reentrant)
    loss_of(y).backward()
    actual = [y, x.grad, *(each.grad for each in module.parameters())]
    assert_close(actual, reference_results(module, x))


@pytest.fixture
def computed(monkeypatch):
    """Which gradients each backward kernel call computed."""
    calls, allocate = [], kernels.empty_gradients

    def recording(call, wanted, *tensors):
        calls.append({name for name, value in wanted._asdict().items() if value})
        return allocate(call, wanted, *tensors)

    monkeypatch.setattr(kernels, "empty_gradients", recording)
    return calls


@for_every_layer
def test_no_work_for_frozen_parameters(layer, computed):
    module, x = layer.build(), layer.batch().requires_grad_()
    expected = reference_results(module, x)[1]
    loss_of(module.requires_grad_(False)(x)).backward()
    assert_close(x.grad, expected)
    assert set().union(*computed) == {"x"}


@for_every_layer
def test_no_work_for_parameters_in_a_derivative_by_x(layer, computed):
    module, x = layer.build(), layer.batch().requires_grad_()
    (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    torch.autograd.grad(slope.sum(), x, create_graph=True)
    assert set().union(*computed) == {"x"}


@for_every_layer
def test_no_work_for_an_input_without_a_gradient(layer, computed):
    module = layer.build().requires_grad_(False)
    spline_layers(module)[0].spline_weight.requires_grad_()
    module(layer.batch()).sum().backward()
    assert computed[-1] == {"weight"}


@for_every_layer
def test_parametrize(layer):
    module, x = layer.build(), layer.batch()
    plain = module(x)
    for each in spline_layers(module):
        parametrize.register_parametrization(each, "spline_weight", torch.nn.Softplus())
    actual = training_results(module, x)
    assert not torch.allclose(actual[0], plain)
    assert_close(actual, reference_results(module, x))


@for_every_layer
def test_an_in_place_operator_may_follow(layer):
    module, x = layer.build(), layer.batch()
    expected = training_results(module, x, lambda x: module(x).relu())
    assert_close(training_results(module, x, lambda x: module(x).relu_()), expected)


@for_every_layer
def test_a_weight_changed_before_the_backward_pass_is_refused(layer):
    module = layer.build()
    y = module(layer.batch().requires_grad_())
    spline_layers(module)[0].spline_weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
