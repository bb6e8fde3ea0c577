import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from scipy.special import expit

from kasam import KASAM, SplineLayer


def scipy_sam(x, weight, densities):
    y = 0
    for block in np.split(weight, np.cumsum(densities)[:-1], axis=1):
        count = block.shape[1]
        knots = (np.arange(count + 4) - 3) / (count - 3)
        y = y + sum(BSpline(knots, block[i], 3)(x[:, i]) for i in range(x.shape[1]))
    return y


def random_kasam(*sizes, **keywords):
    model = KASAM(*sizes, dtype=torch.float64, **keywords)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize(("inputs", "outputs", "hidden"), [(2, 1, 3), (1, 1, 1), (5, 4, 11)])
def test_it_computes_the_papers_formula(inputs, outputs, hidden):
    model = random_kasam(inputs, outputs, hidden_features=hidden)
    x = torch.rand(50, inputs, dtype=torch.float64)
    inner, outer = (parameter.detach().numpy() for parameter in model.parameters())
    densities = (4, 8, 16, 32)
    h = scipy_sam(x.numpy(), inner[..., :hidden], densities)
    g = scipy_sam(x.numpy(), inner[..., hidden:], densities)
    expected = scipy_sam(expit(h), outer, densities) + h.sum(1, keepdims=True) / (hidden * inputs)
    np.testing.assert_allclose(model(x).detach(), expected + g, atol=1e-10)


def test_gradients_to_second_order():
    model = random_kasam(2, 2, num_basis=(4, 6), residual_scale=0.5)
    x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model, x)
    assert torch.autograd.gradgradcheck(model, x)


def test_only_the_inner_functions_start_away_from_zero():
    model = KASAM(8, 2, device="meta").to_empty(device="cpu")
    for layer in model.modules():
        if isinstance(layer, SplineLayer):
            layer.reset_parameters()
    hidden, direct = model.inner.spline_weight.detach().split([17, 2], -1)
    assert hidden.std() == pytest.approx(0.05, rel=0.05)
    assert not direct.any()
    assert not model.outer.spline_weight.any()


def test_leading_axes_and_empty_batches():
    model = random_kasam(3, 2)
    x = torch.rand(4, 5, 3, dtype=torch.float64)
    torch.testing.assert_close(model(x), model(x.flatten(0, 1)).view(4, 5, 2))
    torch.testing.assert_close(model(x[0, 0]), model(x)[0, 0])
    assert model(x[:0]).shape == (0, 5, 2)


def test_the_range_and_the_extrapolation_describe_the_inputs():
    model = random_kasam(2, grid_range=(-3.0, 3.0), extrapolation="periodic")
    x = torch.randn(20, 2, dtype=torch.float64)
    torch.testing.assert_close(model(x + 6), model(x))
    assert model.outer.grid.tolist() == [[0.0] * 5, [1.0] * 5]
    assert model.outer.extrapolation == "constant"


@pytest.mark.parametrize(
    "bad", [{"in_features": 0}, {"hidden_features": 0}, {"residual_scale": float("nan")}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        KASAM(**{"in_features": 2, **bad})
