"""What all the layers share: initialisation and the checks on their arguments."""

from functools import partial

import pytest
import torch
from torch import nn

from kasam import SAM, SplineActivation, SplineConv1d, SplineLinear
from kasam_ops import kernels

RANDOM_LAYERS = {"linear": partial(SplineLinear, 3, 3), "conv": partial(SplineConv1d, 3, 3, 1)}
BASED_LAYERS = RANDOM_LAYERS | {"activation": partial(SplineActivation, 3)}
LAYERS = BASED_LAYERS | {"sam": partial(SAM, 3, 3)}


def each_of(layers):
    return pytest.mark.parametrize("make", layers.values(), ids=layers)


@each_of(RANDOM_LAYERS)
@pytest.mark.parametrize("base_activation", [nn.SiLU, None])
def test_the_seed_decides_the_weights(make, base_activation):
    def state(seed):
        torch.manual_seed(seed)
        return make(base_activation=base_activation).state_dict()

    torch.testing.assert_close(state(1), state(1), rtol=0, atol=0)
    assert (state(1)["spline_weight"] != state(2)["spline_weight"]).all()


@each_of(LAYERS)
def test_initialisation_evaluates_and_fits_nothing(make, monkeypatch):
    monkeypatch.delattr(torch.linalg, "lstsq")
    monkeypatch.delattr(kernels, "select")
    assert all(each.isfinite().all() for each in make().parameters())


@each_of(LAYERS)
def test_reset_parameters_gives_a_new_layers_state(make):
    layer = make(grid_range=(-2.0, 3.0))
    for tensor in layer.state_dict().values():
        tensor.fill_(7)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    expected = make(grid_range=(-2.0, 3.0)).state_dict()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


@each_of(BASED_LAYERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtype_reaches_every_parameter_and_the_output(make, dtype):
    layer = make(dtype=dtype, base_activation=nn.PReLU)
    assert {each.dtype for each in layer.parameters()} == {dtype}
    assert layer(torch.randn(3, 3).to(dtype)).dtype == dtype


@each_of(LAYERS)
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"spline_order": 6}, ValueError, "spline_order must be from 0 to 5, got 6"),
        ({"extrapolation": None}, ValueError, "extrapolation must be one of .* got None"),
        ({"grid_range": (1, -1)}, ValueError, r"lo < hi, got \(1.0, -1.0\)"),
        ({"grid_range": (0, torch.ones(2))}, ValueError, r"each of 3 features, got shape \(2,\)"),
        ({"dtype": torch.int32}, TypeError, "dtype must be one of .* got torch.int32"),
    ],
)
def test_a_bad_grid_or_dtype_is_refused(make, keywords, error, message):
    with pytest.raises(error, match=message):
        make(**keywords)


@each_of(BASED_LAYERS)
def test_a_bad_grid_size_or_base_activation_is_refused(make):
    with pytest.raises(ValueError, match=r"grid_size must be from 1 to \d+, got 0"):
        make(grid_size=0)
    with pytest.raises(TypeError, match="a module class, a callable or None, got 'silu'"):
        make(base_activation="silu")


@each_of(LAYERS)
def test_a_wrong_input_is_named(make):
    layer = make()
    with pytest.raises(ValueError, match=r"expected 3 .*, got 4"):
        layer(torch.ones(4, 4))
    with pytest.raises(TypeError, match=r"x has dtype torch\.float64, but weight has .*float32"):
        layer(torch.ones(3, 3).double())
    with pytest.raises(ValueError, match="x is on meta, but weight is on cpu"):
        layer(torch.ones(3, 3, device="meta"))


def test_a_negative_width_is_refused():
    with pytest.raises(ValueError, match="out_features must be at least 0, got -1"):
        SplineLinear(3, -1)
