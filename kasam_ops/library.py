"""The kernels as registered operators, for the compiler, dispatch modes and tensor subclasses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kasam_ops import derivatives, kernels, sparse
from kasam_ops.spec import Call, Gradients, Spec, Wanted

_OPERANDS = "Tensor? bounds, Tensor x, Tensor? scale, Tensor weight, Tensor? base"
_CALL = (
    "int order, str extrapolation, int[] densities, float lo, float hi, SymInt groups, "
    "int[] stride, int[] dilation, SymInt[] pad_before, SymInt[] pad_after, bool sparse, "
    "int derivative, str backend, ScalarType dtype"
)
_TENSOR_COUNT = 6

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
    x, weight, base, bias = (found[i] if wanted[i] else None for i in range(len(wanted)))
    return x, weight, base, bias


def _read_call(arguments: Sequence[Any]) -> Call:
    fields: list[Any] = [
        tuple(field) if isinstance(field, list) else field for field in arguments[_TENSOR_COUNT:]
    ]
    split = len(Spec._fields)
    return Call(Spec(*fields[:split]), *fields[split : split + 3])


def _all_tensors(gradients: Gradients, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands in."""
    return tuple(like.new_empty(0) if each is None else each for each in gradients)


def _run_forward(*arguments: Any) -> Tensor:
    return kernels.forward(_read_call(arguments), *arguments[:_TENSOR_COUNT])


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, wanted = _read_call(arguments), Wanted(*arguments[-1])
    return _all_tensors(kernels.backward(call, wanted, *arguments[:_TENSOR_COUNT]), arguments[1])


def _fake_forward(*arguments: Any) -> Tensor:
    return kernels.empty_output(_read_call(arguments), arguments[1], arguments[3])


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    _, x, _, weight, base = arguments[:5]
    wanted = Wanted(*arguments[-1])
    grad_x, grad_weight, grad_base, grad_bias = kernels.empty_gradients(wanted, x, weight, base)
    if wanted.weight and _read_call(arguments).spec.sparse:
        grad_weight = sparse.empty_like(weight)
    return _all_tensors((grad_x, grad_weight, grad_base, grad_bias), x)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.call = _read_call(inputs)
    ctx.save_for_backward(*inputs[: _TENSOR_COUNT - 1])


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.call = _read_call(inputs)
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT])
    ctx.set_materialize_grads(False)


def _differentiate_forward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[1:_TENSOR_COUNT]
    return _for_all_inputs(ctx, derivatives.of_forward(ctx.call, ctx.saved_tensors, needs, grad))


def _differentiate_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[1:_TENSOR_COUNT]
    real = [None if each is None or each.shape == (0,) else each for each in cotangents]
    return _for_all_inputs(ctx, derivatives.of_backward(ctx.call, ctx.saved_tensors, needs, real))


def _for_all_inputs(ctx: Any, gradients: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    # An empty list passes for a list of tensors, whose gradient must be a list too.
    rest: list[Any] = [[] if need == [] else None for need in ctx.needs_input_grad[_TENSOR_COUNT:]]
    return None, *gradients, *rest


for _name, _run, _fake, _save, _differentiate in (
    ("forward", _run_forward, _fake_forward, _save_forward, _differentiate_forward),
    ("backward", _run_backward, _fake_backward, _save_backward, _differentiate_backward),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kasam::{_name}", _fake, lib=_library)
    torch.library.register_autograd(
        f"kasam::{_name}", _differentiate, setup_context=_save, lib=_library
    )
