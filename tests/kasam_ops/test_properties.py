"""What holds for awkward values, shapes and strides, on every back end."""

import math
import random

import numpy as np
import pytest
import torch

from kasam_ops import reference, spline_activation, spline_basis, spline_conv, spline_linear
from kasam_ops.checks import DTYPES
from kasam_ops.spec import EXTRAPOLATIONS
from oracles import scipy_basis, spread

orders = pytest.mark.parametrize("order", range(6))
extrapolations = pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
full_precisions = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)


def bases_of(x, num_basis, **grid):
    """x [N] -> [N, num_basis], read out of the fused op by an identity weight."""
    return spline_linear(x[:, None], torch.eye(num_basis, dtype=x.dtype)[None], **grid)


def with_gradients(function, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    y = function(*leaves)
    return y, *torch.autograd.grad(y.sum(), leaves)


@pytest.mark.parametrize("order", range(1, 6))
@extrapolations
@full_precisions
def test_knots_and_their_neighbours(backend, order, extrapolation, dtype):
    grid = {"grid_range": (-0.3, 1.1), "spline_order": order, "extrapolation": extrapolation}
    num_basis = 7 if extrapolation == "periodic" else 7 + order
    knots = (-0.3 + 0.2 * torch.arange(-8, 16, dtype=torch.float64)).to(dtype)
    x = torch.cat([knots, knots.nextafter(knots - 1), knots.nextafter(knots + 1)])
    expected = scipy_basis(x, num_basis, **grid).to(dtype)
    close = {"rtol": 0, "atol": 100 * torch.finfo(dtype).eps}
    torch.testing.assert_close(bases_of(x, num_basis, **grid), expected, **close)
    window = spline_basis(x, num_basis, **grid)
    torch.testing.assert_close(spread(*window, num_basis), expected, **close)


@full_precisions
def test_a_step_function_takes_the_cell_to_the_right_of_a_knot(backend, dtype):
    x = torch.tensor([-1, -0.5, 0, 0.5, 1], dtype=dtype)
    assert torch.equal(bases_of(x, 4, spline_order=0), torch.eye(4, dtype=dtype)[[0, 1, 2, 3, 3]])


@pytest.mark.parametrize(("cells", "step"), [(49, 1), (7, 5), (11, 10)])
def test_whole_knots_start_their_own_cells(backend, cells, step):
    x, weight = torch.arange(float(cells))[:, None] * step, torch.arange(float(cells))[None]
    y = spline_activation(x, weight, grid_range=(0, cells * step), spline_order=0)
    assert y.flatten().tolist() == list(range(cells))


@pytest.mark.parametrize("extrapolation", ["fade", "constant", "linear"])
@full_precisions
def test_both_ends_belong_to_any_range(backend, extrapolation, dtype):
    pick = random.Random(0)
    for _ in range(20):
        lo, cells = pick.uniform(-3, 3), pick.randint(1, 30)
        hi = lo + pick.uniform(0.1, 5)
        grid = {"grid_range": (lo, hi), "extrapolation": extrapolation}
        ends = torch.tensor([lo, hi], dtype=dtype)
        steps = bases_of(ends, cells, spline_order=0, **grid)
        assert torch.equal(steps, torch.eye(cells, dtype=dtype)[[0, -1]])
        # A polyline through 0, 1, 2... has the inside slope at its ends.
        line = torch.arange(cells + 1, dtype=dtype).view(1, -1)
        _, slopes, _ = with_gradients(
            lambda x, w, grid=grid: spline_activation(x, w, spline_order=1, **grid),
            ends[:, None],
            line,
        )
        expected = torch.full_like(slopes, cells / (hi - lo))
        torch.testing.assert_close(slopes, expected, rtol=1e-5, atol=0)


@orders
@extrapolations
def test_bases_in_the_range_are_a_partition_of_unity(backend, order, extrapolation):
    x = torch.rand(200) * 2 - 1
    bases = bases_of(x, 13, spline_order=order, extrapolation=extrapolation)
    assert bases.min() >= -1e-7
    assert (bases != 0).sum(1).max() <= order + 1
    torch.testing.assert_close(bases.sum(1), torch.ones(200))


@orders
@extrapolations
@pytest.mark.parametrize("outputs", [1, 19])
def test_nan_spoils_its_own_row_and_the_weight_gradient(backend, order, extrapolation, outputs):
    def function(x, weight):
        return spline_linear(x, weight, spline_order=order, extrapolation=extrapolation)

    x, weight = torch.randn(21, 3), torch.randn(3, 40, outputs)
    clean_y, clean_grad_x, _ = with_gradients(function, x, weight)
    x[4, 1] = math.nan
    y, grad_x, grad_weight = with_gradients(function, x, weight)
    others = torch.arange(21) != 4
    assert y[4].isnan().all()
    assert not grad_weight.isfinite().all()
    torch.testing.assert_close(y[others], clean_y[others])
    torch.testing.assert_close(grad_x[others], clean_grad_x[others])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_spoils_only_the_outputs_that_see_it(backend, dtype):
    x = torch.randn(2, 3, 9).to(dtype)
    x[1, 2, 4] = math.nan
    assert torch.equal(spline_activation(x, torch.randn(9, 8).to(dtype)).isnan(), x.isnan())
    assert torch.equal(spline_basis(x, 8)[1].isnan().any(-1), x.isnan())
    expected = torch.zeros(2, 6, 9, dtype=torch.bool)
    expected[1, 4:, 3:6] = True
    y = spline_conv(x, torch.randn(1, 3, 8, 6).to(dtype), padding=1, groups=3)
    assert torch.equal(y.isnan(), expected)


def huge_values(dtype):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([min(each, largest) for each in (1e3, 3e9, 1e19, 1e308)], dtype=dtype)
    sizes = torch.cat([sizes, sizes.new_full((1,), math.inf)])
    return torch.cat([-sizes, sizes])[:, None]


@orders
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("extrapolation", ["fade", "constant"])
def test_huge_and_infinite_inputs_fade_or_hold(backend, order, dtype, extrapolation):
    def function(x, weight):
        return spline_linear(x, weight, spline_order=order, extrapolation=extrapolation)

    x, weight = huge_values(dtype), torch.randn(1, 9, 5).to(dtype)
    y, grad_x, grad_weight = with_gradients(function, x, weight)
    assert not grad_x.any()
    if extrapolation == "fade":
        assert not y.any() and not grad_weight.any()
    else:
        at_the_ends, _, expected = with_gradients(function, x.sign(), weight)
        torch.testing.assert_close((y, grad_weight), (at_the_ends, expected))


@pytest.mark.parametrize("order", range(1, 6))
@full_precisions
def test_huge_inputs_follow_the_tangent(backend, order, dtype):
    grid = {"spline_order": order, "extrapolation": "linear"}
    x = torch.tensor([[-1e30], [-3e9], [1e3], [1e19]], dtype=dtype)
    weight = torch.arange(9, dtype=dtype).square()[None]
    y, grad_x, _ = with_gradients(lambda x, w: spline_activation(x, w, **grid), x, weight)
    for derivative, actual in enumerate((y, grad_x)):
        expected = (scipy_basis(x, 9, **grid, derivative=derivative) * weight).sum(-1)
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)


@full_precisions
def test_huge_inputs_wrap_around_and_infinite_ones_have_no_phase(backend, dtype):
    x = huge_values(dtype)[:, 0]  # every finite one is a whole number of periods from zero
    bases = bases_of(x, 6, extrapolation="periodic", grid_range=(0.0, 2.0))
    at_zero = scipy_basis(torch.zeros(8), 6, (0.0, 2.0), extrapolation="periodic")
    torch.testing.assert_close(bases[x.isfinite()], at_zero.to(dtype))
    assert bases[x.isinf()].isnan().all()


def test_the_base_term_has_its_limits_at_the_infinities(backend):
    x = torch.tensor([[-math.inf], [-1e30], [1e30], [math.inf]])
    y, grad_x = with_gradients(
        lambda x: spline_linear(x, torch.ones(1, 8, 1), base_weight=torch.ones(1, 1)), x
    )
    torch.testing.assert_close((y, grad_x), (x.relu(), (x > 0).float()))


@pytest.mark.parametrize(
    ("leading", "inputs", "outputs"), [((0,), 3, 2), ((2, 0, 4), 3, 2), ((5,), 0, 2), ((5,), 3, 0)]
)
def test_empty_linear_gives_the_bias_and_zero_gradients(backend, leading, inputs, outputs):
    shapes = (*leading, inputs), (inputs, 8, outputs), (outputs, inputs), (outputs,)
    tensors = [torch.randn(shape) for shape in shapes]
    y, *gradients, grad_bias = with_gradients(
        lambda x, w, base, bias: spline_linear(x, w, base_weight=base, bias=bias), *tensors
    )
    assert torch.equal(y, tensors[3].expand(*leading, outputs))
    assert torch.equal(grad_bias, torch.full((outputs,), float(math.prod(leading))))
    for gradient, shape in zip(gradients, shapes, strict=False):
        assert torch.equal(gradient, torch.zeros(shape))


def test_empty_batches_in_the_other_ops(backend):
    y, _, grad_weight = with_gradients(spline_activation, torch.ones(0, 3), torch.ones(3, 8))
    assert y.shape == (0, 3) and not grad_weight.any()
    x, weight = torch.ones(0, 2, 5, 5), torch.ones(2, 3, 3, 8, 4)
    y, _, grad_weight = with_gradients(spline_conv, x, weight)
    assert y.shape == (0, 4, 3, 3) and not grad_weight.any()
    assert [each.shape for each in spline_basis(torch.ones(0, 3), 8)] == [(0, 3), (0, 3, 4)]


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 3, 2)])
def test_leading_axes_are_rows(backend, leading):
    x, weight = torch.randn(*leading, 3), torch.randn(3, 8, 5)
    bases = scipy_basis(x, 8).float()
    expected = torch.einsum("...ik,iko->...o", bases, weight)
    torch.testing.assert_close(spline_linear(x, weight), expected)
    diagonal = weight[..., 0]
    torch.testing.assert_close(spline_activation(x, diagonal), (bases * diagonal).sum(-1))


def test_basis_of_a_scalar(backend):
    first, values = spline_basis(torch.tensor(0.0), 7)
    assert first.shape == () and first == 2
    torch.testing.assert_close(values, torch.tensor([1, 4, 1, 0]) / 6)


def test_dense_basis_of_a_scalar_on_a_range_of_tensors():
    x = torch.tensor(0.3)
    bases = reference.dense_basis(x, 8, grid_range=torch.tensor([-1.0, 1.0]))
    torch.testing.assert_close(bases, reference.dense_basis(x, 8))


def test_sizes_may_be_arrays():
    x, weight = torch.rand(1, 2, 5, 5), torch.randn(2, 2, 2, 12, 3)
    y = spline_conv(x, weight, stride=np.array([1, 2]))
    assert torch.equal(y, spline_conv(x, weight, stride=(1, 2)))
    x, weight = torch.rand(4, 2), weight[:, 0, 0]
    y = spline_linear(x, weight, num_basis=2 ** np.arange(2, 4))
    assert torch.equal(y, spline_linear(x, weight, num_basis=(4, 8)))


def scrambled(shape, pick):
    """A random tensor whose axes lie in any order, with gaps, offsets and zero strides."""
    order = pick.sample(range(len(shape)), len(shape))
    storage = torch.randn([3 * shape[axis] + 1 for axis in order], dtype=torch.float64)
    view = storage.permute([order.index(axis) for axis in range(len(shape))])
    for axis, size in enumerate(shape):
        step = pick.choice([0, 1, 1, 2, 3])
        kept = slice(1, 1 + size * step, step) if step else slice(1, 2)
        view = view[(slice(None),) * axis + (kept,)]
    return view.expand(shape)


@pytest.mark.parametrize("seed", range(12))
def test_strides_change_nothing_and_operands_are_left_alone(backend, seed):
    pick = random.Random(seed)
    rows, inputs, outputs = pick.choice([1, 6, 19]), pick.choice([1, 5]), pick.choice([1, 4, 17])
    size, kernel = pick.choice([((), ()), ((), ()), ((5,), (2,)), ((3, 4), (2, 2))])
    op = spline_conv if kernel else spline_linear
    shapes = [(rows, inputs, *size), (inputs, *kernel, 6, outputs), (outputs, inputs, *kernel)]
    shapes += [(outputs,), (rows, outputs, *(length - 1 for length in size))]
    tensors = [scrambled(shape, pick) for shape in shapes]
    copies = [each.clone(memory_format=torch.contiguous_format) for each in tensors]

    def results(*operands):
        x, weight, base, bias = leaves = [each.detach().requires_grad_() for each in operands[:4]]
        y = op(x, weight, base_weight=base, bias=bias)
        return y, *torch.autograd.grad(y, leaves, operands[4])

    actual = results(*tensors)
    torch.testing.assert_close(tensors, copies, rtol=0, atol=0)
    torch.testing.assert_close(actual, results(*copies), rtol=1e-12, atol=1e-12)


def test_a_range_may_be_written_in_any_usual_way(backend):
    x, weight = torch.randn(9, 2), torch.randn(2, 8, 3)
    expected = spline_linear(x, weight, grid_range=(-1.0, 2.0))
    ends, table = torch.tensor([-1.0, 2.0]), torch.tensor([[-1, -1], [2, 2]])
    for grid_range in (
        [-1, 2],
        ends,
        ends.numpy(),
        table,
        table.numpy(),
        table.tolist(),
        (-1, table[1].half()),
    ):
        torch.testing.assert_close(spline_linear(x, weight, grid_range=grid_range), expected)


@pytest.mark.parametrize("grid_range", [(1000.0, 1001.0), (0.0, 1e-20), (-1e20, 1e20)], ids=str)
def test_a_distant_narrow_or_wide_range_loses_no_accuracy(backend, grid_range):
    lo, hi = grid_range
    x = (lo + (hi - lo) * torch.rand(100, dtype=torch.float64)).float()
    actual = bases_of(x, 32, grid_range=grid_range)
    torch.testing.assert_close(actual.double(), scipy_basis(x, 32, grid_range), rtol=0, atol=1e-5)
