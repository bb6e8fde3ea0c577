import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kasam
from tool_cases import build, randomized


@pytest.mark.parametrize("kind", ["linear", "tanh base", "sam"])
def test_the_curves_sum_to_the_output(kind):
    layer, _ = build(kind)
    x, y = kasam.curves(layer, 9)
    torch.testing.assert_close(x[[0, -1]], layer.grid)
    torch.testing.assert_close(y.sum(1) + getattr(layer, "bias", 0), layer(x))


def test_an_activation_is_its_curves():
    layer = randomized(kasam.SplineActivation(3, base_activation=nn.PReLU(3)))
    x, y = kasam.curves(layer, torch.linspace(-3, 3, 7))
    torch.testing.assert_close(y, layer(x))


def test_a_convolution_has_a_curve_for_each_tap():
    layer = randomized(kasam.SplineConv1d(4, 6, 2, groups=2, bias=False))
    x = torch.randn(1, 4, 2)
    y = kasam.curves(layer, x[0].t()).y  # [position, channel, tap, output of its group]
    taps = y[0, :, 0] + y[1, :, 1]
    torch.testing.assert_close(taps.view(2, 2, 3).sum(1).flatten(), layer(x).flatten())


def test_some_features_without_the_base_term():
    layer, _ = build("linear")
    whole, (x, y) = kasam.curves(layer), kasam.curves(layer, features=[2], base=False)
    torch.testing.assert_close(y + F.silu(x)[..., None] * layer.base_weight[:, 2], whole.y[:, [2]])


def test_strength_is_the_root_mean_square_over_the_range_or_the_data():
    layer = kasam.SplineLinear(2, 1, base_activation=nn.Identity)
    layer.spline_weight.data.zero_()
    layer.base_weight.data.copy_(torch.tensor([[3.0, -1.0]]))
    on_range = kasam.edge_strengths(layer)[""]
    torch.testing.assert_close(on_range, torch.tensor([[3.0], [1.0]]) / 3**0.5, rtol=0.02, atol=0)
    x = torch.randn(5000, 2) * torch.tensor([0.1, 10])
    on_data = kasam.edge_strengths(layer, x)[""]
    torch.testing.assert_close(on_data, torch.tensor([[0.3], [10.0]]), rtol=0.08, atol=0)


@pytest.mark.parametrize("outputs", [0, 2, 20])
@pytest.mark.parametrize("base_activation", [nn.SiLU, None])
def test_every_row_counts_once_in_a_strength(outputs, base_activation):
    layer = kasam.SplineLinear(2, outputs, base_activation=base_activation, extrapolation="linear")
    x = torch.randn(5000, 2)
    x[0, 0] = 500
    x[:, 1] = torch.arange(5000) % 1000 == 0
    expected = kasam.curves(layer, x).y.square().mean(0).sqrt()
    torch.testing.assert_close(kasam.edge_strengths(layer, x)[""], expected)


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be a spline layer"):
        kasam.curves(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"\[N\] or \[N, 2\]"):
        kasam.curves(kasam.SAM(2), torch.zeros(4, 3))
