"""The kernels as registered operators, for the compiler, dispatch modes and tensor subclasses."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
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
_SPEC_FIELDS = len(Spec._fields)
_LIST_FIELDS = [index for index, default in enumerate(Spec()) if isinstance(default, tuple)]

in_graph = ContextVar("in_graph", default=False)
"""Whether the call comes from a compiled graph, which opens forward mode without telling Python."""

_library = torch.library.Library("kasam", "DEF")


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
    fields = list(arguments[_TENSOR_COUNT:])
    for index in _LIST_FIELDS:
        fields[index] = tuple(fields[index])
    return Call(Spec._make(fields[:_SPEC_FIELDS]), *fields[_SPEC_FIELDS : _SPEC_FIELDS + 3])


def _call_forward(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(_read_call(arguments), *arguments[:_TENSOR_COUNT])


def _call_backward(function: Callable[..., Gradients], *arguments: Any) -> tuple[Tensor, ...]:
    found = function(_read_call(arguments), Wanted(*arguments[-1]), *arguments[:_TENSOR_COUNT])
    # An operator cannot return None, and `is_grads_batched` takes none that returns a list.
    return tuple([arguments[1].new_empty(0) if each is None else each for each in found])


def _fake_forward(call: Call, *tensors: Any) -> Tensor:
    return kernels.empty_output(call, tensors[1], tensors[3])


def _fake_backward(call: Call, wanted: Wanted, *tensors: Any) -> Gradients:
    _, x, _, weight, base, _ = tensors
    grad_x, grad_weight, *others = kernels.empty_gradients(call, wanted, x, weight, base)
    if wanted.weight and call.spec.sparse:
        grad_weight = sparse.empty_like(weight)
    return grad_x, grad_weight, others[0], others[1]


def _record_forward(y: Tensor, call: Call, *tensors: Any) -> Any:
    return autograd.record_forward((call, [y]), *tensors)[0]


def _record_backward(found: Sequence[Tensor], call: Call, wanted: Wanted, *tensors: Any) -> Any:
    return autograd.record_backward((call, _only_wanted(found, wanted)), wanted, *tensors)


def _register(
    name: str,
    signature: str,
    call_with: Callable[..., Any],
    fake: Callable[..., Any],
    record: Callable[..., Any],
) -> None:
    """`call_with` turns the operator's arguments into those of `kernels`' function of its name."""
    _library.define(name + signature, tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.kasam, name).default

    def run(*arguments: Any) -> Any:
        return call_with(getattr(kernels, name), *arguments)

    def reroute(*arguments: Any) -> Any:
        token = in_graph.set(True)
        try:
            return call_with(getattr(kasam_ops.routing, name), *arguments)
        finally:
            in_graph.reset(token)

    def differentiable(*arguments: Any) -> Any:
        tensors = arguments[:_TENSOR_COUNT]
        if kasam_ops.routing.has_tangents(tensors):  # given to a graph that was traced without them
            return reroute(*arguments)
        recording = autograd.is_recording(tensors)
        if not recording and are_plain(tensors):  # as in a compiled graph
            return run(*arguments)
        with below_autograd():
            found = operator(*arguments)
        return call_with(partial(record, found), *arguments) if recording else found

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, partial(call_with, fake), lib=_library)
    # `register_autograd` would cost more than a small kernel, even with nothing to record.
    _library.impl(name, differentiable, "Autograd")
    _library.impl(name, reroute, BEFORE_TRANSFORMS)


_register(
    "forward",
    f"({_OPERANDS}, Tensor? bias, {_CALL}) -> Tensor",
    _call_forward,
    _fake_forward,
    _record_forward,
)
_register(
    "backward",
    f"({_OPERANDS}, Tensor grad, {_CALL}, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    _call_backward,
    _fake_backward,
    _record_backward,
)
