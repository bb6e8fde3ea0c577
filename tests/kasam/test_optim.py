import copy

import pytest
import torch

import kasam
from kasam.optim import LazyAdam
from kasam_ops.checks import DTYPES
from public_layers import assert_close

OPTIONS = [
    {},
    {"weight_decay": 0.1, "betas": (0.5, 0.9), "foreach": True},
    {"weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True},
    {"amsgrad": True, "maximize": True},
]


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()


def layer(sparse):
    torch.manual_seed(0)
    return kasam.SplineLinear(3, 2, grid_size=100, sparse=sparse, dtype=torch.float64)


def with_sparse_axes(tensor, axes):
    if axes:
        return tensor.to_sparse(axes)
    indices = torch.empty(0, 1, dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, tensor[None], tensor.shape, check_invariants=True)


def batches(count=4):
    return torch.rand(count, 6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("options", OPTIONS)
def test_dense_gradients_get_adam_bit_for_bit(options):
    lazy, plain = layer(False), layer(False)
    train(lazy, LazyAdam(lazy.parameters(), 0.01, **options), batches())
    train(plain, torch.optim.Adam(plain.parameters(), 0.01, **options), batches())
    torch.testing.assert_close(lazy.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", OPTIONS)
def test_touched_rows_get_adam_and_the_rest_keep_their_bits(options):
    lazy, plain, same = layer(True), layer(False), [batches()[0]] * 4
    optimizer = LazyAdam(lazy.parameters(), 0.01, **options)
    train(lazy, optimizer, same)
    train(plain, torch.optim.Adam(plain.parameters(), 0.01, **options), same)
    touched = plain.spline_weight.grad != 0
    expected = torch.where(touched, plain.spline_weight, layer(True).spline_weight)
    torch.testing.assert_close(lazy.state_dict(), plain.state_dict() | {"spline_weight": expected})

    # The rows above now have momentum, and inputs far from them must not release it.
    tensors = [lazy.spline_weight, optimizer.state[lazy.spline_weight]["exp_avg"]]
    before = [tensor[:, 50:].clone() for tensor in tensors]
    train(lazy, optimizer, batches() / 2 - 1)
    assert all(torch.equal(now[:, 50:], old) for now, old in zip(tensors, before, strict=True))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sparse_axes", "contiguous"), [(1, True), (3, True), (2, False), (0, False)]
)
def test_a_gradient_that_holds_every_row_gets_adam(options, dtype, sparse_axes, contiguous):
    start = torch.randn(50, 9, 37).to(dtype)
    lazy = torch.nn.Parameter(start.clone() if contiguous else start.mT.contiguous().mT)
    plain = torch.nn.Parameter(start.double())
    optimizers = LazyAdam([lazy], 0.1, **options), torch.optim.Adam([plain], 0.1, **options)
    for size in (4, 1, 2):
        gradient = size * (1 + torch.rand_like(start)).copysign(torch.randn_like(start))
        lazy.grad, plain.grad = with_sparse_axes(gradient, sparse_axes), gradient.double()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(lazy, plain, dtype)
    assert_close(optimizers[0].state[lazy], optimizers[1].state[plain], dtype)


def test_a_compiled_step_takes_sparse_gradients():
    models = layer(True), layer(True)
    compiled, eager = (LazyAdam(each.parameters(), 0.01) for each in models)
    compiled.step = torch.compile(compiled.step, backend="aot_eager")
    train(models[0], compiled, batches())
    train(models[1], eager, batches())
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_step_between_forward_and_backward_is_noticed():
    model, x = layer(True), batches()[0].requires_grad_()
    model(x).sum().backward()
    loss = model(x).sum()
    LazyAdam([model.spline_weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_refused_before_any_row_moves(index):
    weight = torch.nn.Parameter(torch.zeros(4, 3))
    weight.grad = torch.sparse_coo_tensor(
        [[0, index]], torch.ones(2, 3), (4, 3), check_invariants=False, is_coalesced=True
    )
    with pytest.raises(RuntimeError, match="index out of range"):
        LazyAdam([weight]).step()
    assert not weight.any()


def test_it_follows_sparse_adam_on_an_embedding_with_repeated_indices():
    torch.manual_seed(0)
    lazy = torch.nn.Embedding(20, 3, sparse=True, dtype=torch.float64)
    plain, indices = copy.deepcopy(lazy), torch.randint(20, (6, 9))
    train(lazy, LazyAdam(lazy.parameters(), 0.1, eps=1e-20), indices)
    train(plain, torch.optim.SparseAdam(plain.parameters(), 0.1, eps=1e-20), indices)
    torch.testing.assert_close(lazy.weight, plain.weight)


def test_training_resumes_exactly_from_a_state_dict():
    model = layer(True)
    optimizer = LazyAdam(model.parameters(), 0.01)
    train(model, optimizer, batches())
    resumed = copy.deepcopy(model)
    restored = LazyAdam(resumed.parameters())
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, batches())
    train(resumed, restored, batches())
    assert torch.equal(model.spline_weight, resumed.spline_weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_state_from_another_grid_is_refused_before_anything_moves(sparse):
    def optimizer_of(model):
        return LazyAdam([{"params": [model.bias]}, {"params": [model.spline_weight]}])

    finer, model = kasam.SplineLinear(3, 2, grid_size=200, dtype=torch.float64), layer(sparse)
    saved, optimizer = optimizer_of(finer), optimizer_of(model)
    train(finer, saved, batches())
    optimizer.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"state has shape \(3, 203, 2\)"):
        train(model, optimizer, batches())
    torch.testing.assert_close(model.state_dict(), layer(sparse).state_dict(), rtol=0, atol=0)


def test_a_cuda_graph_may_capture_only_a_fused_step(monkeypatch):
    model = layer(False)
    model(batches()[0]).sum().backward()
    plain, fused = (LazyAdam(model.parameters(), fused=fused) for fused in (None, True))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="fused=True"):
        plain.step()
    assert not model.bias.any()
    fused.step()
    assert model.bias.all()


def test_it_continues_a_run_of_adamw_bit_for_bit():
    plain = layer(False)
    adamw = torch.optim.AdamW(plain.parameters(), 0.01)
    train(plain, adamw, batches())
    lazy = copy.deepcopy(plain)
    optimizer = LazyAdam(lazy.parameters())
    optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
    train(plain, adamw, batches())
    train(lazy, optimizer, batches())
    torch.testing.assert_close(lazy.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_closure_with_a_gradient_that_has_no_rows():
    model = layer(True)

    def closure():
        loss = model(torch.full((1, 3), 9.0, dtype=torch.float64)).sum()
        loss.backward()
        return loss

    expected = closure()
    assert LazyAdam(model.parameters()).step(closure) == expected
    assert torch.equal(model.spline_weight, layer(True).spline_weight)
    assert model.bias.all()


@pytest.mark.parametrize("value", [0.5, torch.nan])
def test_grad_scaler_steps_only_on_finite_sparse_gradients(value):
    model = kasam.SAM(1, sparse=True)
    optimizer, scaler = LazyAdam(model.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.tensor([[value]])).sum()).backward()
    scaler.step(optimizer)
    assert model.spline_weight.count_nonzero() == (4 if value == 0.5 else 0)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"eps": torch.nan}, {"weight_decay": -1}, {"betas": (0.9, 1.0)}]
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LazyAdam(layer(True).parameters(), **bad)
