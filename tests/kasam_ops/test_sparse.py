import dataclasses
import functools

import pytest
import torch
from torch import func
from torch.profiler import profile

import conformance
import kasam
import kasam_ops
from public_layers import assert_close, loss_of, training_results

# A batch of 5 has a tap for each of 8 bases, but not of 300: each takes its own way.
for_both_ways = pytest.mark.parametrize("num_basis", [8, 300])


def twins(num_basis):
    """The same layer with a sparse and with a dense gradient, and a batch."""
    layers = []
    for sparse in (True, False):
        torch.manual_seed(0)
        layers.append(kasam.SplineLinear(3, 3, grid_size=num_basis - 3, sparse=sparse).double())
    return *layers, torch.randn(5, 3, dtype=torch.float64)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("seed", range(60))
def test_it_is_the_reference_gradient_to_second_order(seed, backend, monkeypatch):
    case = conformance.random_case(seed, rows=(1, 2, 19), outputs=(1, 3, 16))
    if seed % 2:
        case = dataclasses.replace(case, densities=tuple(each + 200 for each in case.densities))
    expected = case.results("reference", "cpu", torch.float64, True)
    with_sparse = functools.partial(kasam_ops.spline_linear, sparse=True)
    monkeypatch.setattr(kasam_ops, "spline_linear", with_sparse)
    actual = case.results(backend, "cpu", case.dtype, True)
    assert actual["d weight"].is_sparse
    assert_close(actual, expected, case.dtype)


@pytest.mark.parametrize("num_basis", [2_000, 70_000])
def test_many_taps_sort_into_the_same_rows_on_each_back_end(num_basis):
    x, upstream = torch.randn(90, 6).double(), torch.randn(5, 90).double().t()
    weight = torch.zeros(6, num_basis, 5, dtype=torch.float64, requires_grad=True)
    found = []
    for backend in ("cpu", "torch"):
        with kasam_ops.use_backend(backend):
            y = kasam_ops.spline_linear(x, weight, sparse=True, spline_order=1)
        (gradient,) = torch.autograd.grad(y, weight, upstream)
        found.append((gradient.indices(), gradient.values()))
    torch.testing.assert_close(*found)


@for_both_ways
@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
def test_the_gradient_is_coalesced_and_holds_only_rows_that_are_not_zero(num_basis, backend):
    sparse, dense, x = twins(num_basis)
    x[0] = 50.0
    for layer in (sparse, dense):
        loss_of(layer(x)[:-1]).backward()
    gradient, expected = sparse.spline_weight.grad, dense.spline_weight.grad.to_sparse(2)
    assert gradient.is_coalesced()
    assert torch.equal(gradient.indices(), expected.indices())
    assert_close(gradient.values(), expected.values())


@for_both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_autocast(num_basis, dtype):
    sparse, dense, x = twins(num_basis)
    with torch.autocast("cpu", dtype):
        found = [training_results(layer.float(), x.float()) for layer in (sparse, dense)]
    assert_close(*found, dtype)
    assert_close(
        *(training_results(each.to(dtype), x.to(dtype)) for each in (sparse, dense)), dtype
    )


@for_both_ways
def test_nan_reaches_the_gradient_and_an_empty_batch_has_no_rows(num_basis):
    layer, _, x = twins(num_basis)
    x[0, 0] = torch.nan
    assert training_results(layer, x)[2].values().isnan().any()
    assert training_results(layer, x[:0])[2].values().shape == (0, 3)


def test_inductor():
    sparse, dense, x = twins(300)
    actual = training_results(sparse, x, torch.compile(sparse, fullgraph=True, dynamic=True))
    assert actual[2].is_sparse
    assert_close(actual, training_results(dense, x))


@for_both_ways
def test_a_layer_that_is_used_twice(num_basis):
    sparse, dense, x = twins(num_basis)
    actual = training_results(sparse, x, lambda x: sparse(sparse(x)))
    assert actual[2].is_sparse
    assert_close(actual, training_results(dense, x, lambda x: dense(dense(x))))


@for_both_ways
@pytest.mark.parametrize("by_torch_func", [False, True])
def test_a_loss_on_the_slopes_gets_a_sparse_gradient(num_basis, by_torch_func):
    sparse, dense, x = twins(num_basis)
    for layer in (sparse, dense):
        if by_torch_func:
            slopes = func.vmap(func.jacrev(layer))(x)
        else:
            (slopes,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
        loss_of(slopes).backward()
    assert sparse.spline_weight.grad.is_sparse
    assert_close(sparse.spline_weight.grad, dense.spline_weight.grad)


def test_the_gradient_is_dense_where_pytorch_needs_it_to_be():
    sparse, _, x = twins(300)
    weight = sparse.spline_weight

    def results(sparse):
        def spline(weight):
            return kasam_ops.spline_linear(x, weight, sparse=sparse)

        return [
            torch.autograd.grad(loss_of(spline(weight.exp())), weight)[0],
            func.jacrev(spline)(weight),
            torch.autograd.functional.jacobian(spline, weight, vectorize=True),
        ]

    assert not any(each.is_sparse for each in results(True))
    assert_close(results(True), results(False))


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam]
)
def test_torch_optimizers_train_it(optimizer):
    torch.manual_seed(0)
    model, x = kasam.SAM(2, num_basis=300, sparse=True), torch.rand(16, 2) / 2
    steps = optimizer(model.parameters(), lr=0.1)
    for _ in range(40):
        steps.zero_grad()
        loss = (model(x) - x[:, :1]).square().sum()
        loss.backward()
        steps.step()
    assert loss < 0.02 * x[:, 0].square().sum()
    assert not model.spline_weight[:, 160:].any()


@for_both_ways
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SGD, functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adagrad],
    ids=["SGD", "momentum", "Adagrad"],
)
def test_accumulated_steps_equal_those_on_dense_gradients(num_basis, set_to_none, optimizer):
    sparse, dense, x = twins(num_basis)
    for layer in (sparse, dense):
        steps = optimizer(layer.parameters(), lr=0.1)
        for shift in (0.0, 0.003, 0.2):
            steps.zero_grad(set_to_none)
            for part in (x, x[1:] / 2, x + 0.002):
                loss_of(layer(part + shift)).backward()
            steps.step()
    assert_close(sparse.state_dict(), dense.state_dict())


def largest_allocation(step):
    step()
    with profile(profile_memory=True) as profiler:
        step()
    return max(event.self_cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_allocates_nothing_as_wide_as_k(backend, dtype):
    model = kasam.SAM(2, 2, num_basis=1_000_000, sparse=True, dtype=dtype)
    optimizer = kasam.optim.LazyAdam(model.parameters(), weight_decay=0.1)
    x = torch.rand(64, 2, dtype=dtype, requires_grad=True)

    def step():
        optimizer.zero_grad()
        with kasam_ops.use_backend(backend):
            y = model(x)
        (slopes,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.sum() + slopes.sum()).backward()
        optimizer.step()

    assert 0 < largest_allocation(step) < 100_000


def test_memory_does_not_grow_with_rows_times_inputs_times_outputs():
    rows, inputs, outputs = 200, 50, 100
    weight = torch.zeros(inputs, 1000, outputs, requires_grad=True)
    y = kasam_ops.spline_linear(torch.rand(rows, inputs) / 100, weight, sparse=True).sum()
    largest = largest_allocation(lambda: torch.autograd.grad(y, weight, retain_graph=True))
    assert 0 < largest < rows * inputs * outputs


def test_a_gradient_of_few_rows_does_not_keep_a_whole_table_alive():
    weight = torch.zeros(8, 4000, 1, requires_grad=True)
    y = kasam_ops.spline_linear(torch.full((1000, 8), 0.3), weight, sparse=True)
    (gradient,) = torch.autograd.grad(y.sum(), weight)
    for part in (gradient.values(), gradient.indices()):
        assert 0 < part.untyped_storage().nbytes() <= 2 * part.nbytes
