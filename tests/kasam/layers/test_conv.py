"""The convolution layers against `nn.ConvNd` on a dense basis."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from kasam import SILA, SplineConv1d, SplineConv2d, SplineConv3d
from kasam_ops import reference

LAYERS = {1: SplineConv1d, 2: SplineConv2d, 3: SplineConv3d}
# torch's own warning, about the copy that its "same" padding makes for an even kernel
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def check(x, channels, outputs, kernel, *geometry, activation=F.silu, **keywords):
    """Builds both modules from the same arguments, and compares values and gradients."""
    axes, keywords = len(kernel), keywords | {"dtype": torch.float64}
    grid_range = (-1.0, torch.linspace(0.5, 2, channels))
    own = {"grid_size": 3, "grid_range": grid_range, "base_activation": activation}
    layer = LAYERS[axes](channels, outputs, kernel, *geometry, **keywords, **own)
    leaves = [x.double().requires_grad_(), *map(nn.init.normal_, layer.parameters())]
    x = leaves[0]

    # The base activation is one more basis, and each channel's bases become channels.
    last = x.movedim(-axes - 1, -1)
    bases, weight = reference.dense_basis(last, 6, grid_range=grid_range), layer.spline_weight
    weight = weight.movedim(-2, 1).movedim(-1, 0)
    if activation is not None:
        bases = torch.cat([bases, activation(last).unsqueeze(-1)], dim=-1)
        weight = torch.cat([weight, layer.base_weight.unsqueeze(2)], dim=2)
    dense = getattr(nn, f"Conv{axes}d")(
        channels * bases.shape[-1], outputs, kernel, *geometry, **keywords
    )
    parameters = {"weight": weight.flatten(1, 2)}
    if dense.bias is not None:
        parameters["bias"] = layer.bias
    expected = functional_call(dense, parameters, bases.flatten(-2).movedim(-1, -axes - 1))

    upstream = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, leaves, upstream)) for y in (layer(x), expected)]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
    for name in ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"):
        assert getattr(layer, name) == getattr(dense, name)


@pytest.mark.parametrize("axes", LAYERS)
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["valid", "same", 1, "per axis"])
def test_all_of_nn_convs_arguments(backend, axes, padding_mode, padding):
    pick = random.Random(f"{axes}{padding_mode}{padding}").choice

    def per_axis(*choices):
        return tuple(pick(choices) for _ in range(axes))

    for batch, activation in (((2,), F.silu), ((), F.gelu), ((1,), None)):
        kernel, dilation, groups = per_axis(1, 2, 3), per_axis(1, 2), pick([1, 2, 4])
        stride = 1 if padding == "same" else per_axis(1, 2, 3)
        pads = per_axis(0, 1, 2) if padding == "per axis" else padding
        x = torch.randn(*batch, 4, *per_axis(5, 6))
        geometry = (stride, pads, dilation, groups, pick([True, False]), padding_mode)
        check(x, 4, pick([4, 12]), kernel, *geometry, activation=activation)


def test_grouped_and_dilated_with_an_oblong_kernel(backend):
    check(torch.randn(1, 4, 5, 7), 4, 6, (2, 3), groups=2, dilation=2)


def test_padding_wider_than_the_kernel(backend):
    check(torch.randn(2, 2, 1, 3), 2, 3, (2, 2), padding=3)


@pytest.mark.parametrize(
    ("axes", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_channels_last(backend, axes, layout):
    x = torch.randn(2, 4, *(5, 4, 3)[:axes]).contiguous(memory_format=layout)
    check(x, 4, 6, (2,) * axes, padding=1, groups=2)
    if backend != "reference":
        assert LAYERS[axes](4, 6, 2)(x).is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("axes", "layout"),
    [(1, torch.channels_last), (2, torch.channels_last), (3, torch.channels_last_3d)],
)
def test_a_model_can_be_converted_to_channels_last(axes, layout):
    model = nn.Sequential(LAYERS[axes](3, 4, 2), LAYERS[axes](4, 2, 2))
    x = torch.randn(2, 3, *(5,) * axes)
    expected = model(x)
    expected.sum().backward()
    torch.testing.assert_close(model.to(memory_format=layout)(x), expected)
    assert model[0].spline_weight.is_contiguous() and model[0].spline_weight.grad.is_contiguous()
    assert model.share_memory()[0].spline_weight.is_shared()


def test_zero_padding_adds_nothing(backend):
    layer = SILA(1, 1, 3, padding=1, base_activation=None)
    nn.init.ones_(layer.spline_weight)  # every pixel in range adds exactly one
    expected = torch.tensor([[[4.0, 6, 4], [6, 9, 6], [4, 6, 4]]])
    torch.testing.assert_close(layer(torch.zeros(1, 3, 3)), expected)


def test_an_empty_batch():
    assert SILA(2, 4, 3, stride=2)(torch.ones(0, 2, 7, 5)).shape == (0, 4, 3, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in_channels": 0}, "in_channels must be at least 1, got 0"),
        ({"groups": 4}, "got 4 groups for 4 and 6"),
        ({"kernel_size": (3, 3, 3)}, "kernel_size must be one integer or 2 of them"),
        ({"kernel_size": 0}, "kernel_size must be at least 1, got 0"),
        ({"padding_mode": "wrap"}, "padding_mode must be one of .* got 'wrap'"),
        ({"padding": "same", "stride": 2}, "padding='same' needs a stride of 1, got 2"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        SILA(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | change)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_a_wrong_input_is_named(padding_mode):
    layer = SILA(4, 6, 3, padding=1, padding_mode=padding_mode)
    with pytest.raises(ValueError, match="expected 4 input channels, got 3"):
        layer(torch.ones(1, 3, 5, 5))
    with pytest.raises(ValueError, match=r"or 3 without a batch, got shape \(5, 5\)"):
        layer(torch.ones(5, 5))
