"""Every way that PyTorch has to take a derivative, against reverse mode on the reference."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx

from kasam_ops import kernels, routing, spline_linear, use_backend
from public_layers import assert_close, for_every_layer, loss_of, reference_results


def as_function(module):
    """The module as a function of (parameters, x), and its parameters."""
    parameters = {name: each.detach() for name, each in module.named_parameters()}
    return lambda parameters, x: func.functional_call(module, parameters, x), parameters


def along_lines(module, x):
    """A nonlinear loss as a function of two numbers, which move x and all the parameters."""
    call, parameters = as_function(module)
    moves = {name: torch.randn_like(each) for name, each in parameters.items()}
    move = torch.randn_like(x)

    def loss(t):
        moved = {name: each + t[1] * moves[name] for name, each in parameters.items()}
        return loss_of(call(moved, x + t[0] * move).sin())

    return loss, torch.zeros(2, dtype=x.dtype)


def reference_derivative(function, at, order=1):
    def differentiate(inner):
        return lambda t: functional.jacobian(inner, t, create_graph=True)

    for _ in range(order):
        function = differentiate(function)
    with use_backend("reference"):
        return function(at)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls that reach a back end, and fails if any takes stock operators instead."""
    calls = []
    select = kernels.select

    def counting(name, device):
        calls.append(name)
        return select(name, device)

    monkeypatch.setattr(kernels, "select", counting)
    monkeypatch.delattr(routing, "STOCK_OPS")
    return calls


@for_every_layer
def test_derivatives_up_to_the_fifth_run_fused(layer, kernel_calls):
    loss, at = along_lines(layer.build(), layer.batch(2))

    def derivatives():
        t = at.clone().requires_grad_()
        found = [loss(t)]
        for axis in (0, 1, 0, 0, 1):
            found.append(torch.autograd.grad(found[-1], t, create_graph=True)[0][axis])
        return found

    actual = derivatives()
    assert kernel_calls
    with use_backend("reference"):
        assert_close(actual, derivatives())


@for_every_layer
def test_grad_and_vjp(layer, kernel_calls):
    module, x = layer.build(), layer.batch()
    call, parameters = as_function(module)
    _, *expected = reference_results(module, x)

    def loss(parameters, x):
        return loss_of(call(parameters, x))

    value, pull_back = func.vjp(loss, parameters, x)
    for of_parameters, of_x in (
        func.grad(loss, (0, 1))(parameters, x),
        pull_back(torch.ones_like(value)),
    ):
        assert_close([of_x, *of_parameters.values()], expected)
    assert kernel_calls


@for_every_layer
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_vmap_over_inputs_is_one_kernel_call(layer, axis, kernel_calls):
    module, x = layer.build(), layer.batch(6)
    expected = reference_results(module, x)
    module(x)
    unmapped = len(kernel_calls)
    x.requires_grad_()
    y = func.vmap(module, axis)(x.unflatten(0, (2, 3)).movedim(0, axis)).flatten(0, 1)
    assert len(kernel_calls) == 2 * unmapped
    assert_close([y, *torch.autograd.grad(loss_of(y), [x, *module.parameters()])], expected)


@for_every_layer
@pytest.mark.parametrize("shared_input", [True, False])
def test_vmap_over_an_ensemble(layer, shared_input, kernel_calls):
    members = [layer.build(seed=seed) for seed in range(3)]
    for index, member in enumerate(members):
        for name, buffer in member.named_buffers():
            if name.endswith("grid"):
                buffer.mul_(1 + index / 7)
    inputs = [layer.batch(seed=0 if shared_input else seed) for seed in range(3)]

    def loss(parameters, buffers, x):
        y = func.functional_call(members[0], (parameters, buffers), x)
        return loss_of(y), y

    mapped = func.vmap(func.grad(loss, (0, 2), has_aux=True), (0, 0, None if shared_input else 0))
    x = inputs[0] if shared_input else torch.stack(inputs)
    (of_parameters, of_x), y = mapped(*func.stack_module_state(members), x)
    assert kernel_calls
    for index, member in enumerate(members):
        actual = [each[index] for each in (y, of_x, *of_parameters.values())]
        assert_close(actual, reference_results(member, inputs[index]))


@for_every_layer
def test_per_sample_gradients(layer, kernel_calls):
    module, x = layer.build(), layer.batch()
    call, parameters = as_function(module)
    gradient = func.grad(lambda parameters, sample: loss_of(call(parameters, sample[None])))
    found = func.vmap(gradient, (None, 0))(parameters, x)
    assert kernel_calls
    for index, sample in enumerate(x):
        expected = reference_results(module, sample[None])[2:]
        assert_close([each[index] for each in found.values()], expected)


@for_every_layer
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians_run_fused(layer, jacobian, kernel_calls):
    module, x = layer.build(), layer.batch(2)
    assert_close(jacobian(module)(x), reference_derivative(module, x))
    assert kernel_calls


@for_every_layer
def test_other_jacobians(layer):
    module, x = layer.build(), layer.batch(2)
    expected = reference_derivative(module, x)
    for strategy in ("reverse-mode", "forward-mode"):
        assert_close(functional.jacobian(module, x, vectorize=True, strategy=strategy), expected)


@for_every_layer
def test_second_derivatives_in_every_mix_of_modes(layer, kernel_calls):
    loss, at = along_lines(layer.build(), layer.batch(2))
    expected = reference_derivative(loss, at, 2)
    assert_close(func.hessian(loss)(at), expected)
    assert_close(functional.hessian(loss, at, vectorize=True), expected)
    assert_close(func.jacfwd(func.jacfwd(loss))(at), expected)
    assert_close(func.jacrev(func.jacfwd(loss))(at), expected)
    assert_close(func.jacrev(func.jacrev(loss))(at), expected)


@for_every_layer
def test_third_derivatives_with_forward_mode_at_each_depth(layer, kernel_calls):
    loss, at = along_lines(layer.build(), layer.batch(2))
    expected = reference_derivative(loss, at, 3)
    fwd, rev = func.jacfwd, func.jacrev
    for outer, middle, inner in (
        (fwd, fwd, fwd),
        (fwd, rev, rev),
        (fwd, rev, fwd),
        (rev, fwd, rev),
    ):
        assert_close(outer(middle(inner(loss)))(at), expected)


@for_every_layer
def test_dual_tensors_and_autograd_differentiate_each_other(layer, kernel_calls):
    loss, at = along_lines(layer.build(), layer.batch(2))
    direction = torch.tensor([0.7, -1.3], dtype=at.dtype)
    expected = reference_derivative(loss, at, 2) @ direction
    with forward_ad.dual_level():
        value = loss(forward_ad.make_dual(at.requires_grad_(), direction))
        (slope,) = torch.autograd.grad(value, at, create_graph=True)
        assert_close(forward_ad.unpack_dual(slope).tangent, expected)
        along = forward_ad.unpack_dual(value).tangent
    assert_close(torch.autograd.grad(along, at)[0], expected)


@for_every_layer
def test_no_grad_holds_inside_and_around_a_transform(layer):
    module, x = layer.build(), layer.batch(2)
    slope = func.grad(lambda x: (torch.no_grad()(module)(x).sum() * x).sum())(x)
    assert_close(slope, module(x).sum().expand_as(x))
    assert not slope.requires_grad
    with torch.no_grad():
        assert not func.grad(lambda x: module(x).sum())(x).requires_grad


@for_every_layer
def test_dual_tensors(layer, kernel_calls):
    module, x = layer.build(), layer.batch(2)
    tangent = torch.randn_like(x)
    expected = torch.tensordot(reference_derivative(module, x), tangent, x.dim())
    with forward_ad.dual_level(), torch.no_grad():
        y = module(forward_ad.make_dual(x, tangent))
        assert_close(forward_ad.unpack_dual(y).tangent, expected)


@for_every_layer
def test_a_dual_upstream_gradient_through_a_fused_forward_pass(layer):
    module, x = layer.build(), layer.batch().requires_grad_()
    y, leaves = module(x), [x, *module.parameters()]
    (tangent,) = torch.autograd.grad(loss_of(y), y)
    with forward_ad.dual_level():
        found = torch.autograd.grad(y, leaves, forward_ad.make_dual(torch.ones_like(y), tangent))
        actual = [forward_ad.unpack_dual(each).tangent for each in found]
    assert_close(actual, reference_results(module, x)[1:])


@for_every_layer
def test_training_on_a_derivative_taken_by_torch_func(layer):
    module, x = layer.build(), layer.batch(3)

    def gradients():
        slopes = func.vmap(func.grad(lambda sample: module(sample[None]).square().sum()))(x)
        return torch.autograd.grad(loss_of(slopes), list(module.parameters()))

    actual = gradients()
    with use_backend("reference"):
        assert_close(actual, gradients())


@for_every_layer
def test_functionalize(layer):
    module, x = layer.build().requires_grad_(False), layer.batch(2)
    assert_close(func.functionalize(module)(x), module(x))


@for_every_layer
def test_a_gradient_by_the_grid_is_refused_and_not_zero(layer):
    module, x = layer.build(), layer.batch()
    grids = {name: each for name, each in module.named_buffers() if name.endswith("grid")}
    with pytest.raises(ValueError, match="grid gets no gradient"):
        func.grad(lambda grids: func.functional_call(module, grids, x).sum())(grids)

    expected = module(x)
    for grid in grids.values():
        grid.requires_grad_()
    with torch.no_grad():
        assert torch.equal(module(x), expected)
    with pytest.raises(ValueError, match="grid gets no gradient"):
        module(x)


def operands():
    return torch.rand(4, 2, dtype=torch.float64), torch.randn(2, 7, 3, dtype=torch.float64)


def dual_tangent(function, primals, tangents):
    with forward_ad.dual_level():
        y = function(*map(forward_ad.make_dual, primals, tangents))
        return forward_ad.unpack_dual(y).tangent


def jvp_tangent(function, primals, tangents):
    return func.jvp(function, primals, tangents)[1]


def test_the_grid_is_refused_a_tangent_and_a_gradient_behind_vmap():
    x, weight = operands()
    ends = torch.ones(2, dtype=x.dtype)

    def total(hi):
        return spline_linear(x, weight, grid_range=(-1, hi)).sum()

    for tangent in (dual_tangent, jvp_tangent):
        with pytest.raises(ValueError, match="grid gets no derivative"):
            tangent(total, (ends,), (ends,))
    with pytest.raises(ValueError, match="grid gets no gradient"):
        func.grad(lambda each: func.vmap(total)(each).sum())(ends[None])


@pytest.mark.parametrize("tangent", [dual_tangent, jvp_tangent])
@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_a_tangent_may_have_another_dtype(tangent, dtypes):
    primals, given = (tuple(each.to(dtype) for each in operands()) for dtype in dtypes)
    cast = tuple(each.to(dtypes[0]) for each in given)
    for function in (spline_linear, func.grad(lambda *each: spline_linear(*each).sum(), 1)):
        assert_close(tangent(function, primals, given), tangent(function, primals, cast), dtypes[0])


def test_dual_tensors_made_inside_grad():
    def loss(x, weight, move):
        return loss_of(dual_tangent(lambda x: spline_linear(x, weight), (x,), (move,)))

    arguments = (*operands(), operands()[0])
    with use_backend("reference"):
        expected = func.grad(loss, (0, 1, 2))(*arguments)
    assert_close(func.grad(loss, (0, 1, 2))(*arguments), expected)


def test_dual_tensors_through_a_graph_traced_without_them():
    def slopes(x, weight):
        y = spline_linear(x, weight)
        return torch.autograd.grad(y, x, y, create_graph=True)[0]

    primals, tangents = [each.requires_grad_() for each in operands()], operands()
    with use_backend("reference"):
        expected = dual_tangent(slopes, primals, tangents)
    assert_close(dual_tangent(make_fx(slopes)(*primals), primals, tangents), expected)


def test_vmap_over_no_instances():
    x, weight = operands()
    gradients = func.grad(lambda x, weight: spline_linear(x, weight).sum(), (0, 1))
    found = func.vmap(gradients, (0, None))(x[:0], weight)
    assert [each.shape for each in found] == [(0, 2), (0, 2, 7, 3)]
    assert func.vmap(spline_linear, (None, 0))(x, weight[None][:0]).shape == (0, 4, 3)
