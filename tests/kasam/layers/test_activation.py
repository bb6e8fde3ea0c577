import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kasam import SplineActivation
from kasam_ops import use_backend
from oracles import scipy_basis
from public_layers import assert_close


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Tanh, None])
@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_each_index_along_dim_has_its_own_function(backend, activation, dim, layout):
    x = torch.randn(2, 3, 4, 5, dtype=torch.float64).contiguous(memory_format=layout)
    layer = SplineActivation(x.shape[dim], dim=dim, base_activation=activation).double()
    parameters = [nn.init.normal_(each) for each in layer.parameters()]

    last = x.movedim(dim, -1)
    expected = (scipy_basis(last, 8) * layer.spline_weight).sum(-1)
    if activation is not None:
        expected = expected + activation()(last) * layer.base_weight
    results = [
        (y, *torch.autograd.grad(y.square().sum(), parameters))
        for y in (layer(x), expected.movedim(-1, dim))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_input_gradients(backend, dim):
    layer = SplineActivation(2, dim=dim, dtype=torch.float64)
    nn.init.normal_(layer.spline_weight)
    x = torch.randn(2, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


def test_starts_as_its_base_activation():
    x = 3 * torch.randn(20, 4)
    torch.testing.assert_close(SplineActivation(4)(x), F.silu(x))
    torch.testing.assert_close(SplineActivation(4, base_activation=nn.GELU)(x), F.gelu(x))


@pytest.mark.parametrize("order", range(1, 6))
def test_starts_as_the_identity_without_a_base_activation(order):
    lo, hi = torch.tensor([-1.0, 2.0]), torch.tensor([3.0, 2.5])
    layer = SplineActivation(2, grid_range=(lo, hi), spline_order=order, base_activation=None)
    x = lo + torch.rand(30, 2) * (hi - lo)
    torch.testing.assert_close(layer(x), x)


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 3, 0)])
def test_empty_input(shape):
    assert SplineActivation(3, dim=1)(torch.ones(shape)).shape == shape


def test_a_wrong_axis_is_named():
    with pytest.raises(ValueError, match="expected 3 features along axis 1, got 4"):
        SplineActivation(3, dim=1)(torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match=r"must have an axis 2 of features, got shape \(2, 3\)"):
        SplineActivation(3, dim=2)(torch.ones(2, 3))
    with pytest.raises(TypeError, match="dim must be an integer, got None"):
        SplineActivation(3, dim=None)


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_lies_as_the_parameter_does(rows, dtype):
    layer = SplineActivation(5, grid_size=40, dtype=dtype)
    x = torch.randn(rows, 5, dtype=dtype)
    (gradient,) = torch.autograd.grad(layer(x).sum(), layer.spline_weight)
    assert gradient.is_contiguous()
    with use_backend("reference"):
        assert_close(gradient, *torch.autograd.grad(layer(x).sum(), layer.spline_weight), dtype)
