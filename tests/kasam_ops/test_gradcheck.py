"""First and second derivatives against finite differences, on every back end."""

import pytest
import torch

from kasam_ops import spline_activation, spline_basis, spline_conv, spline_linear
from kasam_ops.spec import EXTRAPOLATIONS

extrapolations = pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)


def check(function, *shapes):
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@extrapolations
@pytest.mark.parametrize("order", range(6))
def test_linear(backend, order, extrapolation):
    def function(x, weight, base, bias):
        grid = {"spline_order": order, "extrapolation": extrapolation}
        return spline_linear(x, weight, **grid, base_weight=base, bias=bias)

    check(function, (6, 3), (3, 7, 2), (2, 3), (2,))


@extrapolations
def test_derivative_of_a_grouped_linear_with_two_densities(backend, extrapolation):
    grid_range = (-1.0, torch.tensor([0.5, 1.0, 1.5, 2.0]))

    def function(x, weight, base):
        grid = {"grid_range": grid_range, "extrapolation": extrapolation, "num_basis": (4, 6)}
        return spline_linear(x, weight, **grid, groups=2, derivative=1, base_weight=base)

    check(function, (2, 3, 4), (2, 10, 6), (6, 2))


@extrapolations
def test_activation(backend, extrapolation):
    check(lambda x, w: spline_activation(x, w, extrapolation=extrapolation), (7, 3), (3, 6))


@extrapolations
def test_basis(backend, extrapolation):
    check(lambda x: spline_basis(x, 6, extrapolation=extrapolation)[1], (9, 2))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolution(backend, axes):
    def function(x, weight, base, bias):
        return spline_conv(x, weight, stride=2, padding=1, groups=2, base_weight=base, bias=bias)

    size, kernel = (5, 3, 2)[:axes], (3, 2, 1)[:axes]
    check(function, (2, 4, *size), (2, *kernel, 5, 6), (6, 2, *kernel), (6,))


def test_third_and_fourth_derivatives(backend):
    def second_derivatives(*tensors):
        x, weight, base = tensors
        loss = spline_linear(x, weight, spline_order=5, base_weight=base).sin().sum()
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        return torch.autograd.grad(penalty, tensors, create_graph=True)[0]

    check(second_derivatives, (2, 2), (2, 7, 2), (2, 2))


@pytest.mark.parametrize("only", range(4), ids=["x", "weight", "base", "bias"])
def test_one_gradient_alone_is_the_same_as_with_the_others(backend, only):
    tensors = [torch.randn(shape) for shape in ((9, 3), (3, 8, 5), (5, 3), (5,))]

    def gradient(wanted):
        x, weight, base, bias = leaves = [
            each.clone().requires_grad_(index in wanted) for index, each in enumerate(tensors)
        ]
        spline_linear(x, weight, base_weight=base, bias=bias).square().sum().backward()
        return leaves[only].grad

    torch.testing.assert_close(gradient([only]), gradient(range(4)))
