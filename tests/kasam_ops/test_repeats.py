"""A remembered call must not stand in for one that needs other checks or another route."""

import contextlib

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile

import kasam
import kasam_ops
from kasam_ops import contraction, reference, repeats
from public_layers import assert_close, for_every_layer


@pytest.fixture
def seen():
    """The arguments of a call that has been remembered."""
    torch.manual_seed(0)
    shapes = {"x": (4, 3), "weight": (3, 8, 2), "base_weight": (2, 3), "bias": (2,)}
    arguments = {name: torch.randn(shape) for name, shape in shapes.items()}
    kasam_ops.spline_linear(**arguments)
    return arguments


@for_every_layer
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_sequence_model_repeats_no_set_up(layer, mode, monkeypatch):
    module = layer.build()
    with mode():
        x = layer.batch(5)
        expected = module(x)
        module(x[:1])
        monkeypatch.delattr(contraction, "check_shapes")
        assert_close(torch.cat([module(step) for step in x.split([1, 0, 3, 1])]), expected)


def test_a_step_runs_no_operator_but_to_allocate_its_result():
    layer, x = kasam.SplineLinear(3, 4), torch.randn(1, 3)
    with kasam_ops.use_backend("cpu"), profile() as profiler, torch.no_grad():
        layer(x)
    assert {event.name for event in profiler.events()} == {"aten::new_empty", "aten::empty"}


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(4, 5)},
        {"x": torch.zeros(4, 3, dtype=torch.float64)},
        {"x": torch.zeros(4, 3, device="meta")},
        {"x": torch.zeros(4, 3).to_sparse()},
        {"base_weight": torch.zeros(2, 4)},
        {"bias": torch.zeros(1)},
        {"bias": 1.0},
    ],
)
def test_bad_arguments_are_still_refused(seen, change):
    with pytest.raises((TypeError, ValueError)):
        kasam_ops.spline_linear(**seen | change)


@pytest.mark.parametrize(
    "change",
    [
        {"derivative": 1},
        {"bias": None},
        {"base_weight": None},
        {"grid_range": (0.0, 1.0)},
        {"grid_range": (torch.zeros(3), 2.0)},
        {"x": torch.complex(torch.ones(4, 3), torch.ones(4, 3)).conj().imag},
    ],
)
def test_other_arguments_take_effect(seen, change):
    expected = reference.spline_linear(**seen | change)
    for _ in range(2):
        assert_close(kasam_ops.spline_linear(**seen | change), expected, torch.float32)


def test_pytorchs_state_takes_effect(seen):
    x = seen.pop("x")

    def run(x):
        return kasam_ops.spline_linear(x, **seen)

    slope = reference.spline_linear(x, **seen | {"bias": None}, derivative=1)
    with forward_ad.dual_level():
        y = run(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(y).tangent, slope, torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert run(x).dtype == dtype
    for pre_dispatch in (False, True):
        assert torch.equal(make_fx(run, pre_dispatch=pre_dispatch)(x)(-x), run(-x))
    assert torch.equal(func.vmap(run)(x[None])[0], run(x))
    assert run(x.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not run(x).requires_grad


def test_a_weight_that_changes_shape_through_data_is_checked_again():
    layer, x = kasam.SplineLinear(3, 2), torch.zeros(1, 3)
    layer(x)
    layer.spline_weight.data = torch.zeros(3, 7, 2)
    with pytest.raises(ValueError, match="bases"):
        layer(x)


def test_the_memory_is_bounded(seen, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_SHAPES", 5)
    for hi in range(1, 20):
        kasam_ops.spline_linear(**seen, grid_range=(0, hi))
    assert len(repeats._known) <= 5
