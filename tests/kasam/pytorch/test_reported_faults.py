"""The kinds of fault that users of other spline libraries have reported."""

import math

import pytest
import torch

import kasam
import kasam_ops
from kasam_ops import reference
from kasam_ops.spec import EXTRAPOLATIONS, MAX_BASIS
from public_layers import (
    assert_close,
    for_every_layer,
    for_layers,
    loss_of,
    reference_results,
    training_results,
)


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_bases_sum_to_one_at_and_beside_the_ends(order, extrapolation, dtype):
    lo, hi = -0.3, 0.7
    ends = torch.tensor([lo, hi], dtype=dtype)
    points = [ends, ends.nextafter(ends.flip(0))]
    if (order, extrapolation) != (0, "fade"):  # that one steps to zero past its ends
        points.append(ends.nextafter(ends * 2))
    x = torch.cat(points).unsqueeze(1)
    for outputs in (1, 20):
        # A read past either end of the weight would meet NaN.
        weight = torch.full((1, 9 + order, outputs), torch.nan, dtype=dtype)[:, 1:-1].fill_(1)
        y = kasam_ops.spline_linear(
            x, weight, grid_range=(lo, hi), spline_order=order, extrapolation=extrapolation
        )
        assert_close(y, torch.ones_like(y), dtype)


@for_every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_column_of_special_values_leaves_the_other_rows_alone(layer, dtype):
    module, x = layer.build(dtype), layer.batch(8, dtype)
    clean = training_results(module, x)
    x.flatten(1)[:5, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e20, 0])
    y, grad_x, grad_weight, *_ = training_results(module, x)
    assert torch.equal(y[5:], clean[0][5:])
    assert torch.equal(grad_x[5:], clean[1][5:])
    assert y[0].isnan().any()
    assert not grad_weight.isfinite().all()
    assert_close(y[4], reference_results(module, x[4:5])[0][0], dtype)


@pytest.mark.parametrize("extrapolation", ["fade", "constant"])
def test_huge_inputs_follow_the_extrapolation(extrapolation):
    weight = torch.arange(8.0).view(1, 8, 1)
    x = torch.tensor([[torch.inf], [1e20], [-1e20], [-torch.inf]], requires_grad=True)
    y = kasam_ops.spline_linear(x, weight, extrapolation=extrapolation)
    expected = [0.0] * 4 if extrapolation == "fade" else [6.0, 6.0, 1.0, 1.0]
    torch.testing.assert_close(y.flatten(), torch.tensor(expected))
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@for_every_layer
def test_no_batch_and_an_empty_batch(layer):
    module, x = layer.build(), layer.batch(1)
    y, grad_x, *of_parameters = reference_results(module, x)
    assert_close(training_results(module, x[0]), [y[0], grad_x[0], *of_parameters])
    empty, _, *of_parameters = training_results(module, x[:0])
    assert empty.shape == y[:0].shape
    assert not any(each.any() for each in of_parameters)


@for_layers("SplineLinear", "SplineActivation", "SAM", "KASAM")
def test_leading_axes(layer):
    module, x = layer.build(), layer.batch(6)
    y, grad_x, *of_parameters = reference_results(module, x)
    expected = [y.unflatten(0, (2, 3)), grad_x.unflatten(0, (2, 3)), *of_parameters]
    assert_close(training_results(module, x.unflatten(0, (2, 3))), expected)


@for_every_layer
def test_transposed_expanded_and_negated_views(layer):
    module, x = layer.build(), layer.batch()
    views = [
        x.transpose(0, -1).contiguous().transpose(0, -1),
        x[:1].expand_as(x),
        x[..., :1].expand_as(x),
        torch.complex(x, x).conj().imag,
    ]
    for view in views:
        assert_close(training_results(module, view), reference_results(module, view.clone()))


@for_every_layer
@pytest.mark.parametrize(
    "reduce",
    [
        torch.sum,
        lambda y: loss_of(y.sum(0)),
        lambda y: loss_of(torch.cat([y.detach(), y], dim=-1)),
        lambda y: loss_of(y.transpose(0, -1).contiguous()),
        lambda y: y.sgn().sum(),
    ],
    ids=["sum", "sum over rows", "cat", "transpose", "zeros with no memory"],
)
def test_strided_upstream_gradients(layer, reduce):
    module, x = layer.build(), layer.batch().requires_grad_()
    y, leaves = module(x), [x, *module.parameters()]
    upstream, *actual = torch.autograd.grad(reduce(y), [y, *leaves], retain_graph=True)
    assert_close(actual, torch.autograd.grad(y, leaves, torch.empty_like(y).copy_(upstream)))


@pytest.mark.parametrize("sparse", [False, True])
def test_bfloat16_with_200_intervals(sparse):
    # At order 0 the value is the cell's own coefficient.
    x = torch.linspace(-1, 1, 1001).bfloat16().unsqueeze(1)
    cells = torch.arange(200).bfloat16().view(1, 200, 1)
    y = kasam_ops.spline_linear(x, cells, spline_order=0)
    assert torch.equal(y.double(), ((x.double() + 1) * 100).floor().clamp(max=199))

    weight = torch.zeros(1, 200, 1, dtype=torch.bfloat16, requires_grad=True)
    crowd = torch.full((4096, 1), 0.5, dtype=torch.bfloat16)
    kasam_ops.spline_linear(crowd, weight, spline_order=0, sparse=sparse).sum().backward()
    assert weight.grad.to_dense()[0, 150, 0] == weight.grad.to_dense().sum() == 4096


@pytest.mark.parametrize(
    ("construct", "shape"),
    [
        (lambda: kasam.SplineLinear(1, 1, grid_size=10), (64, 1)),
        (lambda: kasam.SplineActivation(1, grid_size=10), (64, 1)),
        (lambda: kasam.SplineConv2d(1, 1, 1, grid_size=10), (1, 1, 8, 8)),
        (lambda: kasam.SAM(1, num_basis=13, grid_range=(-1, 1)), (64, 1)),
    ],
)
def test_one_input_and_one_output_learn_a_sine(construct, shape):
    torch.manual_seed(0)
    module, x = construct(), torch.linspace(-1, 1, 64).view(shape)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (module(x) - torch.sin(math.pi * x)).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1e-4


@for_every_layer
@pytest.mark.parametrize("handle", [torch.Tensor.detach, lambda each: each.data])
def test_a_second_call_sees_tensors_changed_in_place(layer, handle):
    module, x = layer.build(), layer.batch()
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            with torch.no_grad():
                before = module(x)
                handle(tensor).mul_(1.25)
                after = module(x)
            assert not torch.equal(after, before)
            assert_close(after, reference_results(module, x)[0])


def far_apart(values, axis):
    """A copy whose last index along `axis` lies past 2^31 elements. Untouched pages are free."""
    strides = list(values.stride())
    strides[axis] = 2**31 // (values.shape[axis] - 1) + values.numel()
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_two_to_the_31(axis):
    torch.manual_seed(0)
    x, weight, upstream = (torch.randn(shape).half() for shape in [(3, 2), (2, 8, 5), (3, 5)])

    def results(x, weight, upstream):
        y = kasam_ops.spline_linear(x.requires_grad_(), weight.requires_grad_())
        return y, *torch.autograd.grad(y, (x, weight), upstream)

    actual = results(*(far_apart(each, axis) for each in (x, weight, upstream)))
    assert_close(actual, results(x, weight, upstream), torch.float16)


def test_the_finest_grid_finds_its_cells_and_a_finer_one_is_refused():
    x = torch.rand(50, 1, generator=torch.Generator().manual_seed(0))
    cells = torch.arange(MAX_BASIS, dtype=torch.float32).view(1, -1, 1)
    y = kasam_ops.spline_linear(x, cells, grid_range=(-0.5, 1.5), spline_order=0)
    assert torch.equal(y.double(), ((x.double() + 0.5) * MAX_BASIS / 2).floor())
    with pytest.raises(ValueError, match=str(MAX_BASIS)):
        kasam.SAM(1, num_basis=MAX_BASIS + 1)


def test_a_narrow_range_far_from_zero():
    torch.manual_seed(0)
    x, weight, grid_range = 1e5 + torch.rand(50, 1), torch.randn(1, 20, 3), (1e5 + 0.001, 1e5 + 1)
    expected = reference.spline_linear(x.double(), weight.double(), grid_range=grid_range)
    assert_close(kasam_ops.spline_linear(x, weight, grid_range=grid_range), expected, torch.float32)
