"""from_efficient_kan and from_pykan, against those libraries' formulas on SciPy's bases."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.interpolate import BSpline
from torch import nn

import kasam
from kasam.convert import from_efficient_kan, from_pykan


def make_knots(features, order, even, cells=5):
    steps = torch.full((features, cells + 2 * order), 2 / cells)
    if not even:
        steps *= torch.empty_like(steps).uniform_(0.15, 2)
    knots = F.pad(steps.double().cumsum(1), (1, 0))
    return (knots - knots.mean(1, keepdim=True) + 0.2 * torch.rand(features, 1)).float()


def bases(x, knots, num_basis):
    width = knots.shape[1] - num_basis + 1
    values = [
        [BSpline.basis_element(own[k : k + width], False)(column) for k in range(num_basis)]
        for column, own in zip(x.t().numpy(), knots.double().numpy(), strict=True)
    ]
    return torch.tensor(np.nan_to_num(values)).permute(2, 0, 1)


def efficient_kan(widths, x, even=True, order=3, scaler=True, activation=F.silu):
    """A state dict, and its output."""
    state, x = {}, x.double()
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        layer = {
            "base_weight": 0.5 * torch.randn(outputs, inputs),
            "spline_weight": 0.5 * torch.randn(outputs, inputs, 5 + order),
            "grid": make_knots(inputs, order, even),
        }
        weight = layer["spline_weight"].double()
        if scaler:
            layer["spline_scaler"] = torch.randn(outputs, inputs)
            weight = weight * layer["spline_scaler"][..., None]
        splines = torch.einsum("nik,oik->no", bases(x, layer["grid"], 5 + order), weight)
        x = splines + activation(x) @ layer["base_weight"].double().t()
        state |= {f"layers.{index}.{key}": value for key, value in layer.items()}
    return state, x.float()


def pykan(widths, x, even=True, affine=True):
    state, x = {}, x.double()
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        grid, coef = make_knots(inputs, 3, even), 0.5 * torch.randn(inputs, outputs, 8)
        base, scale, mask = *0.5 * torch.randn(2, inputs, outputs), torch.ones(inputs, outputs)
        mask[0, 0], mask[1, 0] = 0, 0.5
        splines = torch.einsum("nik,iok->nio", bases(x, grid, 8), coef.double())
        x = (mask * (base * F.silu(x)[..., None] + scale * splines)).sum(1)
        layer = {"grid": grid, "coef": coef, "mask": mask, "scale_base": base, "scale_sp": scale}
        if not affine:
            return layer, x.float()
        state |= {f"act_fun.{index}.{key}": value for key, value in layer.items()}
        state[f"symbolic_fun.{index}.mask"] = torch.zeros(outputs, inputs)
        state[f"symbolic_fun.{index}.affine"] = torch.ones(outputs, inputs, 4)
        for node in ("subnode", "node"):
            factor, shift = 0.5 + torch.rand(outputs), 0.3 * torch.randn(outputs)
            state |= {f"{node}_scale_{index}": factor, f"{node}_bias_{index}": shift}
            x = factor * x + shift
    return state, x.float()


both = pytest.mark.parametrize(
    ("make", "convert"), [(efficient_kan, from_efficient_kan), (pykan, from_pykan)]
)


@pytest.fixture
def x():
    return 1.5 * torch.randn(2000, 3)


@both
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_even_knots_keep_their_grid(make, convert, prefix, x):
    state, expected = make((3, 4, 2), x)
    before, random = {key: value.clone() for key, value in state.items()}, torch.get_rng_state()
    model = convert({prefix + key: value for key, value in state.items()})
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5)
    assert [layer.grid_size for layer in model] == [5, 5]
    torch.testing.assert_close(state, before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@both
@pytest.mark.parametrize("tolerance", [1e-3, 1e-4])
def test_uneven_knots_meet_the_tolerance(make, convert, tolerance, x):
    state, expected = make((3, 6, 4, 2), x, even=False)
    model = convert(state, tolerance=tolerance)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("order", "even"), [*itertools.product(range(1, 6), (True, False)), (0, True)]
)
def test_a_single_layer_of_any_order(order, even, x):
    state, expected = efficient_kan((3, 2), x, even, order, scaler=False, activation=F.gelu)
    layer = from_efficient_kan(state, prefix="layers.0", base_activation=nn.GELU, x=x[:9])
    assert isinstance(layer, kasam.SplineLinear) and layer.spline_order == order
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-5 if even else 1e-3)


def test_float64_reaches_further(x):
    state, _ = efficient_kan((3, 2), x, even=False, scaler=False)
    state = {key: value.double() for key, value in state.items()}
    knots, weight, base = (
        state[f"layers.0.{key}"] for key in ("grid", "spline_weight", "base_weight")
    )
    x = x.double()
    expected = torch.einsum("nik,oik->no", bases(x, knots, 8), weight) + F.silu(x) @ base.t()
    model = from_efficient_kan(state, tolerance=1e-8)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-8)


def test_a_pykan_layer_keeps_its_mask_through_training(x):
    state, expected = pykan((3, 2), x, affine=False)
    layer = from_pykan(state)
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-5)
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert (kasam.edge_strengths(layer)[""] == 0).nonzero().tolist() == [[0, 0]]


def test_knots_that_a_constant_feature_collapsed(x):
    state, _ = pykan((3, 2), x, affine=False)
    silenced = state | {"coef": state["coef"] * torch.tensor([1, 1, 0]).view(3, 1, 1)}
    expected = from_pykan(silenced)(x)
    state["grid"][2] = 0.25
    torch.testing.assert_close(from_pykan(state)(x), expected, rtol=0, atol=1e-5)


def test_the_result_loads_into_a_model_of_the_original_size(x):
    model = from_pykan(pykan((3, 4, 2), x, even=False)[0])
    fresh = nn.Sequential(kasam.SplineLinear(3, 4), kasam.SplineLinear(4, 2))
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))


def test_a_refusal_gives_the_error_that_was_reached(x):
    state, expected = efficient_kan((3, 2), x, even=False)
    with pytest.raises(ValueError, match=r"'layers.0' .* error reached was") as caught:
        from_efficient_kan(state, max_grid_size=20)
    reached = float(re.search(r"reached was (\S+),", str(caught.value))[1])
    model = from_efficient_kan(state, max_grid_size=20, tolerance=1.01 * reached)
    assert reached / 2 < (model(x) - expected).abs().max() < 1.2 * reached


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"symbolic_fun.1.mask": torch.eye(2, 4)}, r"symbolic edges .* \(1, 0, 0\), \(1, 1, 1\)"),
        ({"node_scale_0": torch.ones(3)}, "multiplication nodes after 'act_fun.0'"),
        ({"head.weight": torch.ones(1)}, "cannot represent 'head.weight'"),
        ({"act_fun.0.coef": torch.full((3, 4, 8), torch.nan)}, "'act_fun.0.coef' holds NaN"),
        ({"act_fun.1.mask": torch.ones(2, 4)}, r"'act_fun.1.mask' must have shape \(4, 2\)"),
        ({"act_fun.0.grid": -torch.arange(12.0).expand(3, 12)}, "out of order"),
        ({"act_fun.0.grid": torch.arange(6.0).expand(3, 6)}, "6 knots"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(change, message, x):
    with pytest.raises(ValueError, match=message):
        from_pykan(pykan((3, 4, 2), x)[0] | change)


def test_the_wrong_kind_of_file(x):
    state, _ = pykan((3, 2), x)
    with pytest.raises(ValueError, match="efficient-kan state dicts have 'spline_weight'"):
        from_efficient_kan(state)
    with pytest.raises(TypeError, match="'model' is a dict: pass the state dict itself"):
        from_pykan({"model": state})
