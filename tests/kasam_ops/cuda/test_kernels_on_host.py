"""The CUDA kernels and their launch plans, run on the pretend card against the reference."""

import dataclasses
import random

import pytest
import torch

import kasam_ops
from conformance import Case, check, random_case, random_conv_case
from gpu_cases import FEWEST_ROWS, GATHER, LARGE, PATHS
from kasam.accuracy import TOLERANCE, relative_error
from kasam_ops import kernels
from kasam_ops.spec import EXTRAPOLATIONS, Call, Spec, Wanted

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FAMILIES = [PATHS[name][0] for name in ("small", "slabs", "one output", "few outputs")]


def pick_card(card, seed):
    pick = random.Random(seed).choice
    card.configure(pick([1, 1, 2, 5]), pick([99, 163, 227]), pick([False, True]))


@pytest.mark.parametrize("name", PATHS)
def test_each_path_matches_the_reference(card, name):
    case, expected = PATHS[name]
    check(case, "cuda", second_order=True)
    assert card.kernels() >= set(expected.split())


@pytest.mark.parametrize("name", PATHS)
def test_results_do_not_depend_on_the_order_of_threads_and_blocks(card, name):
    case = PATHS[name][0]
    forwards = case.results("cuda", "cpu", case.dtype, False)
    card.configure(reverse=True)
    for key, value in case.results("cuda", "cpu", case.dtype, False).items():
        assert torch.equal(value, forwards[key]), key


@pytest.mark.parametrize("seed", range(60))
def test_random_linear_cases(card, seed):
    pick_card(card, seed)
    check(random_case(seed, rows=(1, 19, 70, 300)), "cuda", second_order=seed % 3 == 0)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(card, seed):
    pick_card(card, seed)
    check(random_conv_case(seed), "cuda", second_order=seed % 3 == 0)


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("outputs", [1, 45])
def test_orders_and_extrapolations_in_shared_memory(card, outputs, order, extrapolation):
    # Two periodic bases come round several times in one window.
    densities = (2, 9) if extrapolation == "periodic" else (order + 1, 9)
    check(Case(200, 6 if outputs == 1 else 2, outputs, densities, order, extrapolation), "cuda")
    assert not any(kernel.startswith("gather") for kernel in card.kernels())


@pytest.mark.parametrize("name", LARGE)
def test_the_plans_of_an_h100(card, name):
    card.configure(processors=132)
    check(dataclasses.replace(LARGE[name], rows=FEWEST_ROWS[name]), "cuda")
    assert not any(kernel.startswith("gather") for kernel in card.kernels())


def test_a_small_problem_takes_one_launch_forward_and_two_backward(card):
    card.configure(processors=132)
    Case(rows=32, inputs=16, outputs=16).results("cuda", "cpu", F32, False)
    assert [launch.kernel for launch in card.launches()] == GATHER.split()
    assert card.peak_scratch == 0


def run(backend, case, x, weight, base, bias, grad):
    leaves = [each.detach().requires_grad_() for each in (x, weight, base, bias)]
    with kasam_ops.use_backend(backend):
        y = case.apply(*leaves)
    return y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def operands(case):
    grad = torch.randn(case.rows, case.outputs, generator=torch.Generator().manual_seed(1))
    return *(each.float() for each in case.tensors()), grad.bfloat16().float()


def assert_matches(case, tensors):
    expected = run("reference", case, *(each.double() for each in tensors))
    for actual, wanted in zip(run("cuda", case, *tensors), expected, strict=True):
        assert relative_error(actual, wanted) <= TOLERANCE[F32]


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("dtypes", [(F32, F32), (F16, F32), (F32, BF16)])
def test_autocast_mixes_dtypes(card, case, dtypes):
    x, weight, base, bias, grad = operands(case)
    tensors = x.to(dtypes[0]), weight.to(dtypes[1]), base, bias, grad
    expected = run("reference", case, *(each.double() for each in tensors))
    with torch.autocast("cpu", BF16):
        found = run("cuda", case, *tensors)
    assert found[0].dtype == BF16
    for actual, wanted in zip(found[:4], expected, strict=False):
        assert relative_error(actual, wanted) <= TOLERANCE[actual.dtype]


@pytest.mark.parametrize("case", FAMILIES)
def test_broadcast_and_misaligned_tensors(card, case):
    tensors = operands(case)
    assert_matches(case, [each[:1].expand_as(each) for each in tensors])
    assert_matches(case, [*tensors[:4], torch.ones(()).expand_as(tensors[4])])
    shifted = [torch.cat([each.new_zeros(1), each.flatten()])[1:].view_as(each) for each in tensors]
    assert_matches(case, shifted)


def test_channels_last(card):
    case = PATHS["conv slabs"][0]
    x, *parameters = (each.float() for each in case.tensors())
    grad = torch.randn(4, 72, 7, 5, generator=torch.Generator().manual_seed(0))
    x, grad = (each.contiguous(memory_format=torch.channels_last) for each in (x, grad))
    assert_matches(case, [x, *parameters, grad])


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("extrapolation", ["fade", "constant"])
def test_knots_and_huge_values(card, case, extrapolation):
    case = dataclasses.replace(case, extrapolation=extrapolation)
    x, weight, base, bias, grad = operands(case)
    special = torch.tensor([-1.25, 1.0, -0.8, 3e38, -3e38, 1e10, -1e10, -2.6, 2.35])
    x.view(-1)[: len(special)] = special
    assert_matches(case, [x, weight, base * 0, bias, grad / 64])


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
def test_nan_stays_in_its_row_and_reaches_the_weight_gradient(card, case, extrapolation):
    case = dataclasses.replace(case, extrapolation=extrapolation)
    x, *others = operands(case)
    x[3, 1], x[5, 0], x[5, 2] = torch.nan, torch.inf, -torch.inf
    y, grad_x, grad_weight, *_ = run("cuda", case, x, *others)
    assert y[3].isnan().all() and grad_x[3, 1].isnan() and grad_weight[1].isnan().any()
    clean = [row for row in range(case.rows) if row not in (3, 5)]
    assert y[clean].isfinite().all() and grad_x[clean].isfinite().all()
    assert grad_weight[3:].isfinite().all()


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("which", range(4))
def test_each_gradient_alone(card, case, which):
    x, weight, base, _, grad = operands(case)
    call = Call(Spec(), 0, "cuda", F32)
    tensors = (None, x, None, weight, base, grad)
    together = kernels.backward(call, Wanted(True, True, True, True), *tensors)
    alone = kernels.backward(call, Wanted(*(index == which for index in range(4))), *tensors)
    assert relative_error(alone[which], together[which]) <= TOLERANCE[F32]


@pytest.mark.parametrize("case", FAMILIES)
def test_offsets_past_32_bits(card, case, tmp_path):
    """The rows lie far apart in a file with holes, so little memory is touched."""
    tensors = list(operands(case))
    size = 2**32 + 2**28
    storage = torch.from_file(str(tmp_path / "holes"), shared=True, size=size, dtype=F32)
    (tmp_path / "holes").unlink()
    for start, index in enumerate([0, 1, 4]):
        dense = tensors[index]
        strides = ((size - 2**20) // len(dense[1:]) // 4 * 4, *dense.stride()[1:])
        tensors[index] = storage.as_strided(dense.shape, strides, start * 2**16).copy_(dense)
    assert_matches(case, tensors)


@pytest.mark.parametrize("name", PATHS)
def test_scratch_is_bounded(card, name):
    case = PATHS[name][0]
    case.results("cuda", "cpu", case.dtype, False)
    x, *parameters = case.tensors()
    weights = sum(each.numel() for each in parameters) * max(4, case.dtype.itemsize)
    per_processor = 256 * 1024
    assert card.peak_scratch <= 3 * x.numel() * case.dtype.itemsize + weights + per_processor


def test_launches_go_to_the_callers_device_and_stream(card):
    case = PATHS["shared edges"][0]
    case.results("cuda", "cpu", case.dtype, False)
    cpu_index = torch.empty(0).get_device()
    assert {launch[:2] for launch in card.launches()} == {(cpu_index, card.stream)}
    assert card.controls.selected_device() == 0


def test_running_out_of_memory_raises_torchs_error(card, monkeypatch):
    def refuse(like, size):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("kasam_ops.backends.cuda._allocate", refuse)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        check(PATHS["shared edges"][0], "cuda")
    assert card.controls.selected_device() == 0


def test_a_failed_launch_raises_and_the_next_call_works(card):
    card.configure(shared_kib=0)
    with pytest.raises(RuntimeError, match="CUDA error: too much shared memory"):
        check(Case(), "cuda")
    card.configure()
    check(Case(), "cuda")


def test_too_many_channels_are_refused(card):
    x, weight = torch.zeros(()).expand(1, 2**31), torch.zeros(()).expand(2**31, 8, 1)
    with kasam_ops.use_backend("cuda"), pytest.raises(RuntimeError, match="fewer than 2"):
        kasam_ops.spline_linear(x, weight)
