"""The Triton kernels against the reference: on a card, or under TRITON_INTERPRET=1 on the CPU.

test_interpreter.py runs this file the second way.
"""

import dataclasses
import itertools
import math

import pytest
import torch

import kasam_ops
from conformance import Case, check, random_case, random_conv_case
from kasam.accuracy import TOLERANCE, relative_error
from kasam_ops.spec import EXTRAPOLATIONS

pytest.importorskip("triton")

from kasam_ops.backends.triton import launch, plan, tiles
from kasam_ops.backends.triton.layout import INTERPRETED

DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = (
    [pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]  # NumPy's, on inf and NaN
    if INTERPRETED
    else [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)
# A card compiles every case's kernels, which takes far longer than interpreting them.
SEEDS = range(8 if INTERPRETED else 3)
# The kernels that each path must start, and some numbers of outputs that take it.
PATHS = {
    "dot": ({"dot_forward", "dot_input", "dot_weight"}, (5, 16, 37)),
    "gather": ({"gather_forward", "gather_input", "runs_weight"}, (5, 16, 37)),
    "few": ({"gather_forward", "gather_input", "histogram_weight"}, (1, 1, 2, 3, 4)),
}
CONVOLUTION = {"size": (4, 5), "kernel": (2, 2), "stride": (2, 1), "padding": (1, 0)}


@pytest.fixture
def started(monkeypatch):
    """The names of the kernels that the test starts, in order."""
    names, start = [], launch.Launch.__call__

    def record(self, *tensors):
        names.append(self.kernel.fn.__name__)
        start(self, *tensors)

    monkeypatch.setattr(launch.Launch, "__call__", record)
    return names


@pytest.fixture
def use_card(monkeypatch):
    """Plans for an imagined card: one multiprocessor gets the large tiles, many the small ones."""
    real = tiles.card_at(-1 if INTERPRETED else torch.cuda.current_device())

    def use(multiprocessors, dense=None):
        limits = real.limits
        if dense is not None:
            limits = dict.fromkeys(limits, 2**24 if dense else 0)
            monkeypatch.setattr(plan, "ROWS_NOT_WORTH_SORTING", 0)
        card = tiles.Card(multiprocessors, limits, real.tiles)
        monkeypatch.setattr(tiles, "card_at", lambda index: card)

    return use


@pytest.fixture(params=PATHS)
def path(request, use_card):
    """Sends the test's calls down one path, and gives a case that takes it."""
    use_card(1, dense=request.param != "gather")
    return request.param, Case(rows=9, inputs=3, outputs=PATHS[request.param][1][0])


def on_triton(case, *tensors):
    """y, and the gradients of its sum."""
    leaves = [each.to(DEVICE).requires_grad_() for each in tensors]
    with kasam_ops.use_backend("triton"):
        y = case.apply(*leaves, *[None] * (4 - len(leaves)))
    return [each.cpu() for each in (y, *torch.autograd.grad(y.sum(), leaves))]


def on_reference(case, *tensors):
    leaves = [each.detach().clone().requires_grad_() for each in tensors]
    with kasam_ops.use_backend("reference"):
        y = case.apply(*leaves, *[None] * (4 - len(leaves)))
    return [y, *torch.autograd.grad(y.sum(), leaves)]


def is_quick_to_interpret(case):
    chunks = sum(-(-density // 16) for density in case.densities)
    edges = case.groups * case.inputs * math.prod(case.kernel)
    return edges * chunks <= 18 and case.rows * math.prod(case.size) <= 70


def float_tensors(case):
    return [each.float() for each in case.tensors()]


def assert_agree(case, *tensors):
    for actual, expected in zip(
        on_triton(case, *tensors), on_reference(case, *tensors), strict=True
    ):
        assert relative_error(actual, expected) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make_case", [random_case, random_conv_case], ids=["linear", "conv"])
def test_random_cases(path, use_card, make_case, seed):
    name, _ = path
    seed += 100 * list(PATHS).index(name)
    use_card(1 if seed % 3 else 1000, dense=name != "gather")
    drawn = (make_case(1000 * seed + draw, outputs=PATHS[name][1]) for draw in itertools.count())
    check(next(filter(is_quick_to_interpret, drawn)), "triton", DEVICE)


@pytest.mark.parametrize("geometry", [{}, CONVOLUTION], ids=["linear", "conv"])
def test_second_derivatives(path, started, geometry):
    name, case = path
    case = dataclasses.replace(case, rows=2, inputs=1, groups=2, dilation=(1, 2), **geometry)
    check(case, "triton", DEVICE, second_order=True)
    assert PATHS[name][0] <= set(started)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(path, dtype):
    check(dataclasses.replace(path[1], dtype=dtype, per_feature=True), "triton", DEVICE)


def test_several_blocks_along_every_axis(path, use_card):
    name, case = path
    use_card(1000, dense=name != "gather")  # the small tiles
    rows, inputs, outputs = {"dot": (35, 17, 35), "gather": (9, 9, 35), "few": (35, 35, 3)}[name]
    case = dataclasses.replace(case, rows=rows, inputs=inputs, outputs=outputs, densities=(24,))
    check(case, "triton", DEVICE)


def test_whole_blocks(path):
    name, case = path
    case = dataclasses.replace(
        case, rows=32, inputs=4, outputs=4 if name == "few" else 32, groups=2
    )
    check(case, "triton", DEVICE)


def test_splits_add_up_and_repeat_exactly(path, use_card, started):
    use_card(4, dense=path[0] != "gather")
    rows = 520 if path[0] == "gather" else 2050 if path[0] == "few" else 1030
    case = dataclasses.replace(path[1], rows=rows, inputs=1, crowded=True)
    tensors = float_tensors(case)
    first, second = on_triton(case, *tensors), on_triton(case, *tensors)
    assert "add_partials" in started
    exact = on_reference(case, *case.tensors())
    for once, again, expected in zip(first, second, exact, strict=True):
        assert torch.equal(once, again)
        assert relative_error(once, expected) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize(("extrapolation", "outputs"), [("fade", 1), ("periodic", 5)])
def test_sorts_a_few_channels_at_a_time(use_card, started, monkeypatch, extrapolation, outputs):
    use_card(1, dense=False)
    monkeypatch.setattr(plan, "MOST_SORTED", 600)
    case = Case(150, 3, outputs, (35, 17), extrapolation=extrapolation, per_feature=True)
    check(case, "triton", DEVICE)
    assert started.count("runs_weight") == 2


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
def test_ends_knots_and_far_values(path, extrapolation):
    far = {"linear": [-40.0, 40.0], "periodic": [-1e30, 3e38]}.get(extrapolation, [-math.inf, 3e38])
    x = torch.tensor([-1.25, 1.0, -0.5, 0.25, -2.0, 1.75, -1.2500001, 1.0000001, *far])
    # Three cells, and a derivative that jumps at every knot.
    densities = (3 if extrapolation == "periodic" else 4,)
    case = dataclasses.replace(
        path[1], inputs=1, order=1, densities=densities, extrapolation=extrapolation
    )
    weight = torch.randn(1, *densities, case.outputs)
    assert_agree(case, x.unsqueeze(1), weight)


def test_nan_stays_in_its_row_and_reaches_the_weight_gradient(path):
    x, *parameters = float_tensors(path[1])
    x[4, 1] = math.nan
    y, grad_x, grad_weight, *_ = on_triton(path[1], x, *parameters)
    assert y[4].isnan().all()
    assert y.isnan().sum() == y.shape[1]
    assert torch.equal(grad_x.isnan(), x.isnan())
    assert grad_weight[1].isnan().any()
    assert grad_weight[::2].isfinite().all()


@pytest.mark.parametrize("num_basis", [8, 131, 40000])
def test_a_range_far_from_zero(num_basis):
    x = 1000.1 + torch.rand(20, 2) / 10
    weight = torch.randn(2, num_basis, 1)
    ends = torch.tensor([[1000.1] * 2, [1000.2] * 2], dtype=torch.float64)
    expected = kasam_ops.reference.spline_linear(x, weight, grid_range=ends)
    for grid_range in (ends.to(DEVICE), (1000.1, 1000.2)):
        with kasam_ops.use_backend("triton"):
            y = kasam_ops.spline_linear(x.to(DEVICE), weight.to(DEVICE), grid_range=grid_range)
        assert relative_error(y, expected) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("multiprocessors", [1, 1000])
def test_autocast_rounds_neither_x_nor_the_gradients(use_card, multiprocessors):
    use_card(multiprocessors)
    # bfloat16 cannot tell these values apart.
    x, weight = 100 + torch.rand(20, 3) / 4, torch.randn(3, 8, 6)
    results = []
    for backend, device in (("triton", DEVICE), ("reference", "cpu")):
        leaves = [each.to(device).requires_grad_() for each in (x, weight)]
        with kasam_ops.use_backend(backend), torch.autocast(device, torch.bfloat16):
            y = kasam_ops.spline_linear(*leaves, grid_range=(100, 100.25))
        results.append([y, *torch.autograd.grad(y.sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) <= TOLERANCE[torch.bfloat16]


def test_float16_derivatives_of_a_narrow_grid_do_not_overflow():
    x, weight = torch.rand(9, 2).half() / 100, (torch.randn(2, 8, 6) / 1000).half()
    keywords = {"grid_range": (0, 0.01), "derivative": 2}
    with kasam_ops.use_backend("triton"):
        y = kasam_ops.spline_linear(x.to(DEVICE), weight.to(DEVICE), **keywords)
    expected = kasam_ops.reference.spline_linear(x, weight, **keywords)
    assert relative_error(y, expected) <= TOLERANCE[torch.float16]


@pytest.mark.parametrize("geometry", [{}, {"size": (40,), "kernel": (1,), "stride": (1,)}])
def test_an_activation_shares_programs_between_its_groups(geometry):
    case = Case(3, 1, 1, groups=37, padding=(0,), dilation=(1,), per_feature=True, **geometry)
    check(case, "triton", DEVICE)


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(path, wanted):
    case = path[1]
    tensors = float_tensors(case)
    leaves = [each.to(DEVICE, copy=True) for each in tensors]
    leaves[wanted].requires_grad_()
    with kasam_ops.use_backend("triton"):
        case.apply(*leaves).sum().backward()
    expected = on_reference(case, *tensors)[wanted + 1]
    assert relative_error(leaves[wanted].grad, expected) <= TOLERANCE[torch.float32]


def test_offsets_past_32_bits(path):
    case = dataclasses.replace(path[1], rows=3, dtype=torch.float16)
    x, weight, base, bias = (each.half() for each in case.tensors())
    # Only the pages that are written take up memory on the CPU.
    memory = torch.empty(2**31 + 2**12, dtype=torch.float16, device=DEVICE)
    far_x = memory.as_strided(x.shape, (2**30, 1)).copy_(x)
    far_weight = memory.as_strided(weight.shape, (2**30, case.outputs, 1), 64).copy_(weight)
    actual = on_triton(case, far_x, far_weight, base, bias)
    for each, expected in zip(actual, on_reference(case, x, weight, base, bias), strict=True):
        assert relative_error(each, expected) <= TOLERANCE[torch.float16]


def test_a_small_batch_takes_one_launch_forward_and_two_backward(use_card, started):
    use_card(132)
    case = Case(rows=256, inputs=1, outputs=8)
    assert_agree(case, *float_tensors(case))
    assert started == ["dot_forward", "dot_input", "dot_weight"]
