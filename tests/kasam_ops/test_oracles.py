"""Values and gradients against SciPy and scikit-learn, on every back end."""

import pytest
import torch
import torch.nn.functional as F

from kasam.accuracy import TOLERANCE, relative_error
from kasam_ops import reference, spline_activation, spline_basis, spline_conv, spline_linear
from kasam_ops.spec import EXTRAPOLATIONS
from oracles import scipy_basis, sklearn_basis, spread

orders = pytest.mark.parametrize("order", range(6))
extrapolations = pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
RANGE = (-0.7, 1.9)


def keywords(order, extrapolation):
    return {"grid_range": RANGE, "spline_order": order, "extrapolation": extrapolation}


def points(*shape, dtype=torch.float64):
    """About half are in the range, and some are past the end of the fade."""
    return (0.6 + 2 * torch.randn(shape)).to(dtype)


def assert_close(actual, expected, dtype=torch.float64):
    assert actual.dtype == dtype
    assert relative_error(actual, expected) <= TOLERANCE[dtype]


@orders
@extrapolations
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_linear_and_its_gradients_match_scipy(backend, order, extrapolation, dtype):
    grid = keywords(order, extrapolation)
    for num_basis, outputs in ((order + 1, 3), (11, 18), (32, 1)):
        x = points(50, 3, dtype=dtype).requires_grad_()
        weight = torch.randn(3, num_basis, outputs, dtype=dtype, requires_grad=True)
        upstream = torch.randn(50, outputs, dtype=dtype)
        y = spline_linear(x, weight, **grid)
        grad_x, grad_weight = torch.autograd.grad(y, (x, weight), upstream)

        bases, slopes = (scipy_basis(x, num_basis, **grid, derivative=d) for d in (0, 1))
        weight, upstream = weight.double(), upstream.double()
        assert_close(y, torch.einsum("bik,iko->bo", bases, weight), dtype)
        assert_close(grad_weight, torch.einsum("bik,bo->iko", bases, upstream), dtype)
        if num_basis > 1:  # a single periodic basis is constant, so its slope is only rounding
            assert_close(grad_x, torch.einsum("bik,iko,bo->bi", slopes, weight, upstream), dtype)


@orders
@extrapolations
def test_every_derivative_of_the_activation_matches_scipy(backend, order, extrapolation):
    grid = keywords(order, extrapolation)
    x, weight = points(40, 3).requires_grad_(), torch.randn(3, 9, dtype=torch.float64)
    by_autograd = spline_activation(x, weight, **grid)
    for derivative in range(order + 2):
        expected = (scipy_basis(x, 9, **grid, derivative=derivative) * weight).sum(-1)
        assert_close(spline_activation(x, weight, **grid, derivative=derivative), expected)
        # Autograd through the recursion costs the stock operators exponential time.
        if derivative <= 3:
            assert_close(by_autograd, expected)
        if derivative < 3:
            (by_autograd,) = torch.autograd.grad(by_autograd.sum(), x, create_graph=True)


@orders
@extrapolations
def test_basis_matches_scipy(backend, order, extrapolation):
    grid, x = keywords(order, extrapolation), points(4, 10, 3)
    for num_basis in (2 if extrapolation == "periodic" else order + 1, 9):
        for derivative in (0, 1, 2):
            first, values = spline_basis(x, num_basis, **grid, derivative=derivative)
            assert first.dtype == torch.int64
            assert (first.shape, values.shape) == (x.shape, (*x.shape, order + 1))
            last = first if extrapolation == "periodic" else first + order
            assert first.min() >= 0 and last.max() < num_basis
            expected = scipy_basis(x, num_basis, **grid, derivative=derivative)
            assert_close(spread(first, values, num_basis), expected)


@orders
@extrapolations
def test_dense_basis_matches_scipy(order, extrapolation):
    grid, x = keywords(order, extrapolation), points(60, 2)
    for derivative in range(order + 2):
        actual = reference.dense_basis(x, 10, **grid, derivative=derivative)
        assert_close(actual, scipy_basis(x, 10, **grid, derivative=derivative))


@pytest.mark.parametrize("order", range(1, 6))
@pytest.mark.parametrize("extrapolation", ["constant", "linear", "periodic"])
def test_per_feature_ranges_match_scikit_learn(backend, order, extrapolation):
    grid_range = torch.tensor([[-1.0, 0.25, -3.0], [1.0, 0.75, 5.0]], dtype=torch.float64)
    x = points(60, 3)
    bases = sklearn_basis(x, 7, grid_range, order, extrapolation)
    weight = torch.randn(3, bases.shape[-1], 4, dtype=torch.float64, requires_grad=True)
    grid = keywords(order, extrapolation) | {"grid_range": tuple(grid_range)}

    y = spline_linear(x, weight, **grid)
    assert_close(y, torch.einsum("bik,iko->bo", bases, weight))
    assert_close(torch.autograd.grad(y[:, 0].sum(), weight)[0][..., 0], bases.sum(0))
    assert_close(spline_activation(x, weight[..., 0], **grid), (bases * weight[..., 0]).sum(-1))
    assert_close(spread(*spline_basis(x, bases.shape[-1], **grid), bases.shape[-1]), bases)


@extrapolations
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolution_matches_torchs_on_scipys_basis(backend, axes, extrapolation):
    grid, geometry = keywords(3, extrapolation), {"stride": 2, "padding": 1, "groups": 2}
    x = points(2, 4, *(7, 5, 4)[:axes])
    weight = torch.randn(2, *(3, 2, 2)[:axes], 8, 6, dtype=torch.float64)
    channels = scipy_basis(x, 8, **grid).movedim(-1, 2).flatten(1, 2)
    filters = weight.movedim(-2, 1).flatten(0, 1).movedim(-1, 0)
    expected = getattr(F, f"conv{axes}d")(channels, filters, **geometry)
    assert_close(spline_conv(x, weight, **geometry, **grid), expected)


def test_densities_base_term_and_bias_add_up(backend):
    x = points(30, 3)
    weight, base, bias = (torch.randn(s, dtype=torch.float64) for s in ((3, 17, 5), (5, 3), (5,)))
    bases = torch.cat([scipy_basis(x, density) for density in (4, 13)], dim=-1)
    expected = torch.einsum("bik,iko->bo", bases, weight) + F.linear(F.silu(x), base, bias)
    y = spline_linear(x, weight, num_basis=(4, 13), base_weight=base, bias=bias)
    assert_close(y, expected)


def test_derivatives_of_the_base_term_are_silus(backend):
    x = (4 * torch.randn(50, 1, dtype=torch.float64)).requires_grad_()
    expected = x * torch.sigmoid(x)
    for derivative in range(7):
        y = spline_linear(
            x, x.new_zeros(1, 8, 1), base_weight=x.new_ones(1, 1), derivative=derivative
        )
        assert_close(y, expected)
        (expected,) = torch.autograd.grad(expected.sum(), x, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_only_the_result(backend, dtype):
    x, weight = points(20, 300, dtype=dtype), torch.randn(300, 200, 3).to(dtype)
    expected = torch.einsum("bik,iko->bo", scipy_basis(x, 200, RANGE), weight.double())
    y = spline_linear(x, weight, grid_range=RANGE)
    assert y.dtype == dtype
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
