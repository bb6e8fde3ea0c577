import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kasam import LA, SplineLinear
from kasam_ops.spec import EXTRAPOLATIONS
from oracles import scipy_basis


def test_parameters_have_their_documented_names_and_shapes():
    def shapes(layer):
        return {name: tuple(each.shape) for name, each in layer.named_parameters()}

    assert shapes(LA(3, 2)) == {"spline_weight": (3, 8, 2), "base_weight": (2, 3), "bias": (2,)}
    bare = SplineLinear(3, 2, False, grid_size=6, extrapolation="periodic", base_activation=None)
    assert shapes(bare) == {"spline_weight": (3, 6, 2)}
    assert bare.bias is None and bare.base_weight is None
    assert repr(bare) == (
        "SplineLinear(in_features=3, out_features=2, bias=False, grid_size=6, spline_order=3, "
        "extrapolation='periodic')"
    )


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (nn.SiLU, F.silu),
        (nn.SiLU(inplace=True), F.silu),
        (nn.GELU, F.gelu),
        (nn.ReLU(inplace=True), F.relu),
        (nn.PReLU, lambda x: F.leaky_relu(x, 0.25)),
        (torch.tanh, torch.tanh),
        (None, None),
    ],
    ids=["SiLU", "in-place SiLU", "GELU", "in-place ReLU", "PReLU", "tanh", "none"],
)
def test_output_is_spline_plus_base_plus_bias(backend, extrapolation, given, meant):
    grid = {"grid_range": (-0.5, 2.0), "spline_order": 2, "extrapolation": extrapolation}
    layer = SplineLinear(3, 4, grid_size=7, base_activation=given, dtype=torch.float64, **grid)
    nn.init.normal_(layer.bias)
    x = torch.randn(3, 5, 2, dtype=torch.float64).permute(2, 1, 0)
    before = x.clone()

    bases = scipy_basis(x, layer.num_basis, **grid)
    expected = torch.einsum("...ik,iko->...o", bases, layer.spline_weight) + layer.bias
    if meant is not None:
        expected = expected + F.linear(meant(x), layer.base_weight)
    y = layer(x)
    torch.testing.assert_close(y, expected)
    assert torch.equal(x, before)
    weights = [each for each in (layer.spline_weight, layer.base_weight) if each is not None]
    gradients = [torch.autograd.grad(each.square().sum(), weights) for each in (y, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)])
def test_takes_the_shapes_that_nn_linear_takes(leading):
    x = torch.randn(*leading, 3)
    assert SplineLinear(3, 2)(x).shape == nn.Linear(3, 2)(x).shape


def test_the_output_can_be_changed_in_place():
    layer, x = SplineLinear(3, 4), torch.randn(2, 5, 3)
    gradients = [
        torch.autograd.grad(relu(layer(x)).sum(), layer.spline_weight)
        for relu in (torch.relu_, torch.relu)
    ]
    torch.testing.assert_close(*gradients)


def test_each_feature_has_its_own_range(backend):
    lo, hi = torch.tensor([-1.0, 10.0]), torch.tensor([1.0, 50.0])
    own = SplineLinear(2, 3, grid_range=(lo, hi), base_activation=None)
    shared = SplineLinear(2, 3, grid_range=(0.0, 1.0), base_activation=None)
    shared.spline_weight = own.spline_weight
    unit = torch.rand(20, 2)
    torch.testing.assert_close(own(lo + unit * (hi - lo)), shared(unit))


@pytest.mark.parametrize("width", [8, 128])
@pytest.mark.parametrize("keywords", [{}, {"base_activation": None}, {"grid_size": 50}], ids=str)
def test_signals_and_gradients_neither_vanish_nor_explode_in_six_layers(width, keywords):
    stack = nn.Sequential(*(SplineLinear(width, width, **keywords) for _ in range(6)))
    x = torch.randn(64, width, requires_grad=True)
    y = stack(x)
    (grad_x,) = torch.autograd.grad(y, x, torch.randn_like(y))
    through_nn_linear = 3**-3  # each default nn.Linear divides the variance by three
    assert through_nn_linear < y.std(0).mean() < 2
    assert through_nn_linear < grad_x.std() < 2


@pytest.mark.parametrize("seed", range(3))
def test_six_default_layers_train_with_a_default_optimiser(seed):
    torch.manual_seed(seed)
    widths = (4, 32, 32, 32, 32, 32, 1)
    stack = nn.Sequential(*map(SplineLinear, widths[:-1], widths[1:]))
    x = torch.rand(1280, 4) * 2 - 1
    a, b, c, d = x.split(1, dim=1)
    y = torch.sin(3 * a) + b * c + d**2

    optimizer = torch.optim.Adam(stack.parameters())
    for rows in torch.randint(1024, (200, 64)):
        optimizer.zero_grad()
        F.mse_loss(stack(x[rows]), y[rows]).backward()
        optimizer.step()
    assert F.mse_loss(stack(x[1024:]), y[1024:]) < 0.02 * y.var()
