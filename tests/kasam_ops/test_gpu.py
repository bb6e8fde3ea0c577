"""What both GPU back ends promise, on a real card."""

import dataclasses

import pytest
import torch

import kasam_ops
from conformance import Case, check, random_case, random_conv_case
from gpu_cases import FEWEST_ROWS, LARGE, PATHS
from kasam.accuracy import TOLERANCE, relative_error
from kasam_ops.backends import why_unavailable

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

BF16, F32 = torch.bfloat16, torch.float32
each_large_case = pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)


@pytest.fixture(params=["triton", "cuda"], ids="on_{}".format)
def backend(request):
    if reason := why_unavailable(request.param, torch.device("cuda")):
        pytest.skip(reason)
    with kasam_ops.use_backend(request.param):
        yield request.param


def operands(case, device="cuda"):
    """x, weight, base, bias and an upstream gradient."""
    tensors = [each.to(device, case.dtype) for each in case.tensors()]
    with kasam_ops.use_backend("reference"):
        shape = case.apply(tensors[0][:1], *tensors[1:]).shape[1:]
    return [*tensors, torch.randn(case.rows, *shape).to(device, case.dtype)]


def step(case, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors[:4]]
    y = case.apply(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, tensors[4].to(y.dtype))


def reference_step(case, tensors):
    with kasam_ops.use_backend("reference"):
        return step(case, [each.double() for each in tensors])


def assert_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert relative_error(actual, wanted) <= TOLERANCE[actual.dtype]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=["float32", "bfloat16"])
@each_large_case
def test_a_large_case_matches_the_reference(backend, case, dtype):
    case = dataclasses.replace(case, dtype=dtype)
    tensors = operands(case)
    assert_close(step(case, tensors), reference_step(case, tensors))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make_case", [random_case, random_conv_case])
def test_a_random_case_matches_the_reference(backend, make_case, seed):
    check(make_case(seed), backend, "cuda", second_order=seed == 0)


@pytest.mark.parametrize(("outputs", "num_basis"), [(1, 8), (5, 8), (5, 300)])
def test_sizes_of_one(backend, outputs, num_basis):
    check(Case(rows=1, inputs=1, outputs=outputs, densities=(num_basis,)), backend, "cuda")


def test_shifted_views_after_aligned_tensors_of_their_shape(backend):
    case = Case(rows=1024, inputs=32, outputs=128, dtype=BF16)
    tensors = operands(case)
    expected = reference_step(case, tensors)
    assert_close(step(case, tensors), expected)
    shifted = [each.new_empty(each.numel() + 1)[1:].view_as(each).copy_(each) for each in tensors]
    assert_close(step(case, shifted), expected)


def test_tf32_when_it_is_allowed(backend, monkeypatch):
    case = LARGE["small K"]
    tensors = operands(case)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    for actual, wanted in zip(step(case, tensors), reference_step(case, tensors), strict=True):
        assert relative_error(actual, wanted) <= 2**-8  # both factors are cut to 11 bits


# Triton compiles anew for most cases, so only the CUDA kernels get through these in time.
@pytest.mark.parametrize("backend", ["cuda"], ids=["on_cuda"], indirect=True)
def test_many_more_cases(backend):
    for case, _ in PATHS.values():
        check(case, backend, "cuda", second_order=True)
    # With one row a result can be a single sum that nearly cancels, and has no relative accuracy.
    for seed in range(6, 60):
        check(random_case(seed, rows=(7, 70, 3001)), backend, "cuda", second_order=seed % 3 == 0)
        check(random_conv_case(seed, rows=(7, 40)), backend, "cuda")


@pytest.mark.parametrize("name", LARGE)
def test_sanitizer_sample(backend, name):
    check(dataclasses.replace(LARGE[name], rows=FEWEST_ROWS[name]), backend, "cuda")


def test_autocast_changes_only_the_dtype_of_y(backend):
    case = LARGE["small K"]
    tensors = operands(case)
    tensors[4] = tensors[4].to(BF16)
    with torch.autocast("cuda", BF16):
        found = step(case, tensors)
    assert [each.dtype for each in found] == [BF16, F32, F32, F32, F32]
    for actual, wanted in zip(found, reference_step(case, tensors), strict=True):
        assert relative_error(actual, wanted) <= TOLERANCE[BF16]


@each_large_case
def test_nan_stays_in_its_sample(backend, case):
    tensors = operands(case)
    tensors[0][3, 1] = torch.nan
    y, _, grad_weight, *_ = step(case, tensors)
    assert y.flatten(1).isnan().any(1).nonzero().flatten().tolist() == [3]
    assert not grad_weight.isfinite().all()


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 1), (64, 8), (2, 64)])
def test_more_than_two_billion_elements(backend, inputs, outputs):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    case, rows = Case(rows=64, inputs=inputs, outputs=outputs, dtype=BF16), 2**25 + 67
    last = operands(case)
    x = torch.empty(rows, inputs, device="cuda", dtype=BF16).uniform_(-1, 1)
    grad = x.new_zeros(rows, outputs)
    x[-64:], grad[-64:] = last[0], last[4]
    y, grad_x, *others = step(case, [x, *last[1:4], grad])
    assert max(x.numel(), y.numel()) > 2**31
    assert_close([y[-64:], grad_x[-64:], *others], reference_step(case, last))
    assert not grad_x[:-64].any()
    del x, grad, y, grad_x
    torch.cuda.empty_cache()


@each_large_case
def test_work_follows_a_side_stream(backend, case):
    tensors = operands(case)
    expected = step(case, tensors)
    late = [torch.full_like(each, torch.nan) for each in tensors]
    busy = torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would start before these end, and read NaN.
        for _ in range(10):
            busy @ busy
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        found = step(case, late)
    torch.cuda.synchronize()
    assert_close(found, expected)


@each_large_case
def test_a_captured_graph_replays_on_new_values(backend, case):
    static, fresh = operands(case), operands(dataclasses.replace(case, seed=1))
    expected = step(case, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(case, static)
    for target, source in zip(static, fresh, strict=True):
        target.copy_(source)
    for _ in range(2):  # nothing may be left over from one replay to the next
        graph.replay()
        assert_close(found, expected)


@each_large_case
def test_the_host_never_waits(backend, case):
    """This sees torch's waits. Any in native code would break the capture of a graph."""
    tensors = operands(case)
    expected = step(case, tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(case, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected)


@each_large_case
def test_deterministic_mode_gives_identical_bits(backend, case):
    tensors = operands(case)
    expected = reference_step(case, tensors)
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        first, *others = (step(case, tensors) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, expected)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(("outputs", "num_basis"), [(136, 8), (136, 512), (1, 32)])
def test_memory_does_not_grow_with_the_bases(backend, outputs, num_basis):
    case = Case(rows=2**16, inputs=190, outputs=outputs, densities=(num_basis,))
    tensors = operands(case)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(case, tensors)
    scratch = torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in results)
    assert scratch <= 3 * tensors[0].nbytes + sum(each.nbytes for each in tensors[1:4])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_work_follows_the_tensors_device(backend):
    case = LARGE["small K"]
    tensors = operands(case, "cuda:1")
    with torch.cuda.device(0):
        found = step(case, tensors)
        assert torch.cuda.current_device() == 0
    assert_close(found, reference_step(case, tensors))
