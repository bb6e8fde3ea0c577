"""Each private torch name still means what the router takes it to mean."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # no longer public in torch 2.16, but the ONNX exporter traces
from torch.nn.utils import prune

import kasam
from kasam_ops import torch_internals as internals

X = torch.ones(2)


def seen_under(wrap, probe):
    """What `probe(x)` returns inside a function that `wrap` has transformed."""
    found = []

    def function(x):
        found.append(probe(x))
        return x.sum()

    wrap(function)(X)
    return found[0]


def plainly(function):
    return function


def test_assert_async():
    internals.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_async(torch.tensor(False), "the message")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("probe", "wrap"),
    [
        (internals.any_autocast_enabled, torch.autocast("cpu")),
        (internals.is_transforming, func.vmap),
        (internals.is_transforming, func.grad),
        (internals.is_forward_mode, func.jacfwd),
        (internals.is_forward_mode, lambda f: lambda x: func.jvp(f, (x,), (x,))),
        (internals.is_jit_tracing, lambda f: lambda x: trace(f, x)),
    ],
)
def test_the_flags(probe, wrap):
    assert seen_under(wrap, lambda _: probe())
    assert not probe()


def test_exporting_differs_from_compiling():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x * internals.is_exporting()

    assert not torch.compile(Probe(), fullgraph=True, backend="eager")(X).any()
    for strict in (False, True):
        assert torch.export.export(Probe(), (X,), strict=strict).module()(X).all()


def test_a_dual_level_is_forward_mode():
    with forward_ad.dual_level():
        assert internals.is_forward_mode()
        assert internals.is_watched()
        assert not internals.may_be_dual(X) and internals.may_be_dual(forward_ad.make_dual(X, X))
        assert torch.equal(internals.tangent_of(forward_ad.make_dual(X, 2 * X)), 2 * X)


def test_which_transforms_run_fused():
    def probe(_):
        return internals.transforms_can_run_fused()

    assert seen_under(lambda f: func.vmap(func.grad(f)), probe)
    assert seen_under(func.hessian, probe)
    assert not seen_under(func.functionalize, probe)


def test_a_transform_unwraps_its_tensors_and_steps_aside():
    def probe(x):
        transform = internals.Transform()
        inner = (
            transform.unbatch(x)[0] if transform.is_vmap else transform.unwrap(transform.lift(x))
        )
        with transform:
            assert not internals.is_transforming()
            assert torch.equal(inner, X)
            modes = torch.is_grad_enabled()
        assert internals.is_transforming()
        return transform.is_vmap, transform.is_jvp, modes

    assert seen_under(func.vmap, probe) == (True, False, True)
    assert seen_under(func.grad, probe) == (False, False, True)
    assert seen_under(lambda f: torch.no_grad()(func.grad(f)), probe) == (False, False, False)
    assert seen_under(lambda f: lambda x: func.jvp(f, (x,), (x,)), probe) == (False, True, True)


def test_nothing_is_recorded_below_autograd():
    with internals.below_autograd():
        assert not (torch.nn.Parameter(X) * 2).requires_grad


@pytest.mark.parametrize(
    "wrap", [func.vmap, func.grad, make_fx, lambda f: make_fx(f, pre_dispatch=True)]
)
def test_tensors_are_not_plain_while_pytorch_watches_them(wrap):
    matches = internals.guard(X)

    def is_as_before(x):
        return matches(x) and not internals.is_watched()

    for probe in (lambda x: internals.are_plain((x, None)), internals.is_readable, is_as_before):
        assert seen_under(plainly, probe)
        assert not seen_under(wrap, probe)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_guard_sees_the_torchscript_tracer():
    assert not seen_under(lambda f: lambda x: trace(f, x), internals.guard(X))


def test_lazy_tensors_are_not_plain():
    assert not internals.are_plain((torch.complex(X, X).conj().imag,))
    assert not internals.are_plain((torch._efficientzerotensor(2),))


def test_a_guard_frees_only_the_batch_size_and_the_strides():
    batch = torch.ones(3, 2)
    matches = internals.guard(batch, X)
    assert matches(torch.ones(2, 7).t(), torch.ones(4)[::2])
    assert not matches(torch.ones(3, 3), X)
    for other in (torch.ones(3), X[None], X.double(), X.to("meta"), X.clone().requires_grad_(), 1):
        assert not matches(batch, other)


def test_is_batched():
    x, found = X.clone().requires_grad_(), []
    y = x * 2
    y.register_hook(lambda grad: found.append(internals.is_batched(grad)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert found == [False, True]


def test_eager_apply_and_will_use_gradient():
    found = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * b

        @staticmethod
        def backward(ctx, grad):
            found.append([internals.will_use_gradient(node) for node, _ in ctx.next_functions])
            return grad, grad

    a, b = (X.clone().requires_grad_() for _ in range(2))
    total = internals.eager_apply(Product)(a, b).sum()
    torch.autograd.grad(total, a, retain_graph=True)
    total.backward()
    assert found == [[True, False], [True, True]]


def test_nothing_is_synchronized_outside_ddp():
    # The torchrun test covers the inside.
    assert not internals.is_synchronized_by_ddp(torch.nn.Parameter(X))


def test_a_quick_attribute_follows_the_module():
    layer = kasam.SplineLinear(2, 2)
    assert layer.bias is dict(layer.named_parameters())["bias"]
    assert layer.grid is dict(layer.named_buffers())["grid"]
    layer.bias = None
    assert layer.bias is None
    prune.l1_unstructured(layer, "spline_weight", 1.0)
    assert not layer.spline_weight.any()
    del layer.base_weight
    assert not hasattr(layer, "base_weight")


def test_lbfgs_counts_its_parameters_again():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.LBFGS([weight])
    for size in (2, 3):
        weight.data, weight.grad = torch.ones(size), torch.ones(size)
        optimizer.state.clear()
        internals.forget_parameter_count(optimizer)
        optimizer.step(lambda: 1.0)
        assert (weight < 1).all()


def test_shared_hooks_run_on_the_new_module():
    old, new, seen = torch.nn.Tanh(), torch.nn.Tanh(), []
    old.register_forward_pre_hook(lambda *_: seen.append("before"))
    old.register_forward_hook(lambda *_: seen.append("after"))
    old.register_full_backward_hook(lambda *_: seen.append("backward"))
    internals.share_call_hooks(old, new)
    new(X.clone().requires_grad_()).sum().backward()
    assert seen == ["before", "after", "backward"]


def test_a_function_that_is_never_compiled_runs_eagerly_inside_a_compiled_one():
    inner = internals.never_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: inner(x * 2), backend="eager")(torch.ones(())) == 2
