"""The kernels as registered operators, for the compiler, dispatch modes and tensor subclasses."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops import autograd, kernels, sparse
from kasam_ops.spec import Call, Gradients, Spec, Wanted
from kasam_ops.torch_internals import BEFORE_TRANSFORMS, are_plain, below_autograd

_OPERANDS = "Tensor? bounds, Tensor x, Tensor? scale, Tensor weight, Tensor? base"
_CALL = (
    "int order, str extrapolation, int[] densities, float lo, float hi, SymInt groups, "
    "int[] stride, int[] dilation, SymInt[] pad_before, SymInt[] pad_after, bool sparse, "
    "int derivative, str backend, ScalarType dtype"
)
_TENSOR_COUNT = 6

in_graph = ContextVar("in_graph", default=False)
"""Whether the call comes from a compiled graph, which opens forward mode without telling Python."""

_library = torch.library.Library("kasam", "DEF")
_library.define(
    f"forward({_OPERANDS}, Tensor? bias, {_CALL}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
_library.define(
    f"backward({_OPERANDS}, Tensor grad, {_CALL}, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)


def forward(call: Call, *tensors: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.kasam.forward.default(*tensors, *call.spec, *call[1:])
    return y


def backward(call: Call, wanted: Wanted, *tensors: Tensor | None) -> Gradients:
    found = torch.ops.kasam.backward.default(*tensors, *call.spec, *call[1:], list(wanted))
    return _only_wanted(found, wanted)


def _only_wanted(found: Sequence[Tensor], wanted: Wanted) -> Gradients:
    x, weight, base, bias = (found[i] if wanted[i] else None for i in range(len(wanted)))
    return x, weight, base, bias


def _read_call(arguments: Sequence[Any]) -> Call:
    fields: list[Any] = [
        tuple(field) if isinstance(field, list) else field for field in arguments[_TENSOR_COUNT:]
    ]
    split = len(Spec._fields)
    return Call(Spec._make(fields[:split]), *fields[split : split + 3])


def _all_tensors(gradients: Gradients, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands in."""
    return tuple(like.new_empty(0) if each is None else each for each in gradients)


def _run_forward(*arguments: Any) -> Tensor:
    return kernels.forward(_read_call(arguments), *arguments[:_TENSOR_COUNT])


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, wanted = _read_call(arguments), Wanted(*arguments[-1])
    return _all_tensors(kernels.backward(call, wanted, *arguments[:_TENSOR_COUNT]), arguments[1])


def _rerouted_forward(*arguments: Any) -> Tensor:
    call = _read_call(arguments)
    y: Tensor = _reroute(kasam_ops.routing.forward, call, *arguments[:_TENSOR_COUNT])
    return y


def _rerouted_backward(*arguments: Any) -> tuple[Tensor, ...]:
    head = _read_call(arguments), Wanted(*arguments[-1])
    gradients = _reroute(kasam_ops.routing.backward, *head, *arguments[:_TENSOR_COUNT])
    return _all_tensors(gradients, arguments[1])


def _reroute(function: Callable[..., Any], *arguments: Any) -> Any:
    token = in_graph.set(True)
    try:
        return function(*arguments)
    finally:
        in_graph.reset(token)


def _fake_forward(*arguments: Any) -> Tensor:
    return kernels.empty_output(_read_call(arguments), arguments[1], arguments[3])


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    _, x, _, weight, base = arguments[:5]
    call, wanted = _read_call(arguments), Wanted(*arguments[-1])
    grad_x, grad_weight, grad_base, grad_bias = kernels.empty_gradients(
        call, wanted, x, weight, base
    )
    if wanted.weight and call.spec.sparse:
        grad_weight = sparse.empty_like(weight)
    return _all_tensors((grad_x, grad_weight, grad_base, grad_bias), x)


def _differentiable_forward(*arguments: Any) -> Tensor:
    tensors = arguments[:_TENSOR_COUNT]
    if kasam_ops.routing.has_tangents(tensors):  # given to a graph that was traced without them
        return _rerouted_forward(*arguments)
    recording = autograd.is_recording(tensors)
    if not recording and are_plain(tensors):  # as in a compiled graph
        return _run_forward(*arguments)
    with below_autograd():
        y: Tensor = torch.ops.kasam.forward.default(*arguments)
    if recording:
        (y,) = autograd.record_forward((_read_call(arguments), [y]), *tensors)
    return y


def _differentiable_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, wanted = arguments[:_TENSOR_COUNT], Wanted(*arguments[-1])
    if kasam_ops.routing.has_tangents(tensors):
        return _rerouted_backward(*arguments)
    recording = autograd.is_recording(tensors)
    if not recording and are_plain(tensors):
        return _run_backward(*arguments)
    with below_autograd():
        found: tuple[Tensor, ...] = torch.ops.kasam.backward.default(*arguments)
    if not recording:
        return found
    done = _read_call(arguments), _only_wanted(found, wanted)
    return _all_tensors(autograd.record_backward(done, wanted, *tensors), tensors[1])


for _name, _run, _fake, _differentiable, _rerouted in (
    ("forward", _run_forward, _fake_forward, _differentiable_forward, _rerouted_forward),
    ("backward", _run_backward, _fake_backward, _differentiable_backward, _rerouted_backward),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kasam::{_name}", _fake, lib=_library)
    # `register_autograd` would cost more than a small kernel, even with nothing to record.
    _library.impl(_name, _differentiable, "Autograd")
    _library.impl(_name, _rerouted, BEFORE_TRANSFORMS)
