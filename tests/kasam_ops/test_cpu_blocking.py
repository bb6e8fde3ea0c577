"""Shapes that cross each block, tile and thread boundary of the C++ kernels."""

import dataclasses

import pytest
import torch

from conformance import Case, check, random_case, random_conv_case
from kasam_ops import spline_basis, spline_linear, use_backend
from kasam_ops.backends import cpu

pytestmark = pytest.mark.skipif(not cpu.instruction_sets(), reason="the C++ kernels are not built")


def conv(size, kernel, stride=1, padding=0, dilation=1, **rest):
    axes = len(size)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return Case(size=size, kernel=kernel, **{k: (v,) * axes for k, v in geometry.items()}, **rest)


CASES = {
    "row blocks, sorted": Case(rows=1301, inputs=3, outputs=41),
    "row blocks, crowded": Case(rows=1301, inputs=3, outputs=41, crowded=True),
    "row blocks, scattered": Case(rows=1301, inputs=3, outputs=4),
    "sorted levels": Case(rows=300, inputs=3, outputs=20, densities=(4, 8, 16)),
    "sorted periodic": Case(rows=300, inputs=3, outputs=20, order=5, extrapolation="periodic"),
    "column blocks": Case(rows=500, inputs=19, outputs=1100, densities=(5,)),
    "feature blocks": Case(rows=33, inputs=300, outputs=70),
    "one row": Case(rows=1, inputs=150, outputs=200),
    "one row, own ranges": Case(rows=1, inputs=150, outputs=20, per_feature=True),
    "few rows, own periods": Case(
        rows=3, inputs=70, outputs=2, per_feature=True, extrapolation="periodic", derivative=1
    ),
    "three rows": Case(rows=3, inputs=90, outputs=9, densities=(6, 9)),
    "few rows, long": Case(rows=2, inputs=2100, outputs=3, order=1),
    "few rows, wide": Case(rows=11, inputs=3, outputs=2100, extrapolation="periodic"),
    "few rows, groups": Case(rows=5, inputs=7, outputs=19, groups=40),
    "few rows, float16": Case(rows=2, inputs=21, outputs=43, dtype=torch.float16),
    "few rows, bfloat16": Case(rows=2, inputs=21, outputs=43, dtype=torch.bfloat16),
    "few rows, large K": Case(rows=21, inputs=5, outputs=70, densities=(400,)),
    "blocks of few rows": Case(rows=150, inputs=5, outputs=70, densities=(600,)),
    "gathered": Case(rows=77, inputs=5, outputs=70, densities=(600,), strided=True),
    "gathered convolution": conv((5,), (3,), rows=3, inputs=5, outputs=70, densities=(600,)),
    "few rows and inputs, groups": Case(rows=9, inputs=2, outputs=19, groups=3),
    "few rows, an activation rounded": Case(
        rows=7, inputs=1, outputs=1, groups=70, densities=(40,), dtype=torch.float16
    ),
    "few rows, rounded in parts": Case(
        rows=3, inputs=9, outputs=7, groups=5, densities=(900,), dtype=torch.bfloat16
    ),
    "few rows, one group rounded in parts": Case(
        rows=3, inputs=40, outputs=9, densities=(900,), dtype=torch.bfloat16
    ),
    "one row, rounded where touched": Case(
        rows=1, inputs=5, outputs=40, groups=3, densities=(300,), dtype=torch.bfloat16
    ),
    "few rows, periodic on two bases": Case(
        rows=3, outputs=13, order=5, densities=(2,), extrapolation="periodic"
    ),
    "narrow but fine": Case(rows=150, inputs=2, outputs=1, groups=11, densities=(900,)),
    "narrow but fine, strided": Case(
        rows=150, inputs=2, outputs=1, groups=3, densities=(900,), strided=True
    ),
    "gathered periodic": Case(
        rows=70, outputs=6, densities=(600,), extrapolation="periodic", strided=True
    ),
    "narrow row blocks": Case(rows=9001, inputs=3, outputs=1),
    "narrow channel blocks": Case(rows=1100, inputs=37, outputs=2, order=5),
    "narrow group blocks": Case(rows=130, inputs=3, outputs=1, groups=23),
    "narrow one feature": Case(rows=5000, inputs=1, outputs=1, crowded=True),
    "half row blocks": Case(rows=1301, inputs=35, outputs=41, dtype=torch.float16),
    "half column blocks": Case(rows=500, inputs=3, outputs=1100, dtype=torch.bfloat16),
    "half narrow": Case(rows=2500, inputs=37, outputs=1, dtype=torch.bfloat16),
    "bands of one image": conv((45, 37), (3, 3), padding=1, rows=1, inputs=2, outputs=9),
    "bands of channels-first": conv((30, 9), (3, 2), 2, 1, rows=1, outputs=5, strided=True),
    "strided bands": conv((3001,), (5,), stride=3, dilation=2, rows=1, inputs=2, outputs=3),
    "staged samples": conv((14, 14), (4, 4), stride=2, padding=1, rows=50, inputs=1, outputs=16),
    "edge strips": conv((5, 6), (4, 3), rows=130, inputs=2, outputs=5, groups=2),
    "dilated edge strips": conv((7, 6), (3, 2), 2, 1, 3, rows=130, inputs=2, outputs=5),
    "skipped pixels": conv((9, 8), (2, 2), stride=3, rows=5, inputs=2, outputs=5),
    "only padding": conv((1, 2), (1, 1), stride=3, padding=2, rows=5, inputs=2, outputs=5),
    "depthwise": conv((9, 9), (3, 3), padding=1, rows=4, inputs=1, outputs=1, groups=5),
    "pointwise": conv((13, 7), (1, 1), rows=20, inputs=1, outputs=1, groups=19),
    "half convolution": conv((9, 9), (3, 3), rows=40, inputs=9, outputs=9, dtype=torch.bfloat16),
}


@pytest.fixture(params=cpu.instruction_sets())
def build(request):
    previous = cpu.instruction_set()
    cpu.set_instruction_set(request.param)
    yield
    cpu.set_instruction_set(previous)


@pytest.fixture(params=[1, 7], ids=["1 thread", "7 threads"])
def threads(request, monkeypatch):
    """Only the kernels get the threads: on fewer cores, torch's own operators would crawl."""

    def on_threads(kernel):
        def run(*arguments):
            previous = torch.get_num_threads()
            torch.set_num_threads(request.param)
            kernel(*arguments)
            torch.set_num_threads(previous)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(cpu, name, on_threads(getattr(cpu, name)))


@pytest.mark.parametrize("name", CASES)
def test_each_boundary_agrees_with_the_reference(name, build, threads):
    check(CASES[name], "cpu", second_order=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_splits_agree_with_the_reference(seed, threads):
    linear = random_case(seed, rows=(5, 131, 700), inputs=(2, 21), outputs=(1, 3, 11, 67))
    convolution = random_conv_case(seed, rows=(2, 60), inputs=(1, 3), outputs=(1, 9))
    for case in (linear, convolution):
        check(dataclasses.replace(case, dtype=torch.float64), "cpu", second_order=True)


@pytest.mark.parametrize("rows", [25, 40, 700])
def test_values_in_part_of_the_range_agree_with_the_reference(rows, build):
    """Only the rows of the weight between their least and greatest cell are packed."""
    x = (torch.rand(rows, 9) / 4 + torch.linspace(-1.4, 1.2, 9)).double().requires_grad_()
    weight, upstream = torch.randn(9, 50, 21).double(), torch.randn(rows, 21).double()
    found = []
    for backend in ("cpu", "reference"):
        with use_backend(backend):
            y = spline_linear(x, weight)
        found.append((y, *torch.autograd.grad(y, x, upstream)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("outputs", [1, 4, 24])
def test_a_million_rows_in_one_cell_sum_accurately(outputs):
    rows = 2**20
    weight = torch.zeros(1, 8, outputs, requires_grad=True)
    spline_linear(torch.full((rows, 1), 0.1), weight).sum().backward()
    single = torch.zeros(1, 8, outputs, dtype=torch.float64, requires_grad=True)
    spline_linear(torch.full((1, 1), 0.1).double(), single).sum().backward()
    torch.testing.assert_close(weight.grad.double(), single.grad * rows, rtol=3e-5, atol=0)


def test_many_rows_on_a_fine_grid_sum_the_base_gradient_accurately():
    x, base = torch.ones(100_000, 4), torch.zeros(1, 4, requires_grad=True)
    spline_linear(x, torch.zeros(4, 50_000, 1), base_weight=base).mean().backward()
    torch.testing.assert_close(base.grad, torch.nn.functional.silu(x[:1]), rtol=3e-5, atol=0)


@pytest.mark.parametrize("neighbour", [0.5, 1e9])
def test_a_periodic_value_just_below_the_range_is_in_the_last_cell(neighbour, build):
    x, weight = torch.tensor([[-1e-20], [neighbour]]), torch.arange(4.0).view(1, 4, 1)
    y = spline_linear(x, weight, grid_range=(0, 1), spline_order=0, extrapolation="periodic")
    assert y[0] == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 17])
def test_every_16_bit_value_converts_as_in_torch(dtype, rows, build):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight = torch.stack([values, values.roll(5)], dim=1)
    x = torch.zeros(rows, 1, dtype=dtype)
    # At the middle of its one cell a linear spline is the mean of two weights, often a tie.
    y = spline_linear(x, weight.t().contiguous()[None], spline_order=1)[0]
    expected = (weight.float() / 2).sum(1).to(dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("own_ranges", [False, True])
def test_basis_windows_across_blocks_agree_with_stock_operators(order, own_ranges, build):
    x = torch.randn(150, 19) * 1.5
    grid_range = (-1 - torch.rand(19), 1.0) if own_ranges else (-1.0, 1.0)
    found = []
    for backend in ("cpu", "torch"):
        with use_backend(backend):
            found.append(spline_basis(x, 9, spline_order=order, grid_range=grid_range))
    torch.testing.assert_close(*found)
