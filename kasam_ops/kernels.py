"""Allocates results and runs a back end's kernels on them, below autograd."""

from typing import Any

import torch
from torch import Tensor

from kasam_ops import sparse
from kasam_ops.backends import select, takes_any_layout
from kasam_ops.spec import MAX_SILU_DERIVATIVE, Call, Gradients, Wanted

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(x: Tensor) -> torch.memory_format:
    """Channels-last results for a channels-last x, as torch's convolutions give."""
    layout = _CHANNELS_LAST.get(x.dim())
    if layout is None or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return torch.contiguous_format
    return layout


def empty_output(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    if not call.spec.stride:
        if call.dtype is x.dtype:  # twice as quick without the keyword
            return x.new_empty(x.shape[0], weight.shape[-1])
        return x.new_empty((x.shape[0], weight.shape[-1]), dtype=call.dtype)
    size = call.spec.output_size(x.shape[2:], weight.shape[1:-2])
    shape = (x.shape[0], weight.shape[-1], *size)
    return torch.empty(shape, dtype=call.dtype, device=x.device, memory_format=memory_format(x))


def empty_gradients(
    call: Call, wanted: Wanted, x: Tensor, weight: Tensor, base: Tensor | None
) -> Gradients:
    dense = torch.contiguous_format
    return (
        torch.empty_like(x, memory_format=memory_format(x)) if wanted.x else None,
        _empty_weight_gradient(call, weight) if wanted.weight else None,
        torch.empty_like(base, memory_format=dense) if wanted.base and base is not None else None,
        weight.new_empty(weight.shape[-1]) if wanted.bias else None,
    )


def _empty_weight_gradient(call: Call, weight: Tensor) -> Tensor:
    if call.spec.groups > 1 and takes_any_layout(call.backend, weight):
        *edges, bases, outputs = weight.shape
        if outputs == call.spec.groups and weight.stride(-2) <= 1:
            # As an activation's parameter lies. A group then writes whole cache lines.
            return weight.new_empty((outputs, *edges, bases)).movedim(0, -1)
    return torch.empty_like(weight, memory_format=torch.contiguous_format)


def forward(
    call: Call,
    bounds: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    y = empty_output(call, x, weight)
    if call.derivative > MAX_SILU_DERIVATIVE and base is not None:
        raise _derivative_error(call.derivative)
    if x.is_meta:
        return y
    backend = select(call.backend, x.device)
    if x.numel() and weight.numel():
        backend.forward(call, bounds, x, scale, weight, base, bias, y)
    elif bias is None:
        y.zero_()
    else:
        y.movedim(1, -1).copy_(bias)
    return y


def backward(
    call: Call,
    wanted: Wanted,
    bounds: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    base: Tensor | None,
    grad: Tensor,
) -> Gradients:
    if call.spec.sparse and wanted.weight:
        return _sparse_backward(call, wanted, bounds, x, scale, weight, base, grad)
    gradients = empty_gradients(call, wanted, x, weight, base)
    if call.derivative + wanted.x > MAX_SILU_DERIVATIVE and base is not None:
        raise _derivative_error(call.derivative + wanted.x)
    if x.is_meta:
        return gradients
    if x.numel() and weight.numel():
        select(call.backend, x.device).backward(
            call, bounds, x, scale, weight, base, grad, *gradients
        )
        return gradients
    for gradient in gradients[:3]:
        if gradient is not None:
            gradient.zero_()
    if gradients[3] is not None:
        gradients[3].copy_(grad.sum([0, *range(2, grad.dim())]))
    return gradients


def _sparse_backward(call: Call, wanted: Wanted, *tensors: Any) -> Gradients:
    bounds, x, scale, weight, _, grad = tensors
    if x.is_meta or not (x.numel() and weight.numel()):
        grad_weight = sparse.empty_like(weight)
    elif sparse.dense_is_cheaper(call.spec, x, weight):
        found: Any = backward(with_dense_gradient(call), wanted, *tensors)
        return found[0], sparse.from_dense(call, found[1]), found[2], found[3]
    else:
        grad_weight = sparse.weight_gradient(call, bounds, x, scale, weight, grad)
    others = wanted._replace(weight=False)
    found = backward(call, others, *tensors) if any(others) else (None,) * 4
    return found[0], grad_weight, found[2], found[3]


def with_dense_gradient(call: Call) -> Call:
    return call._replace(spec=call.spec._replace(sparse=False))


def _derivative_error(derivative: int) -> ValueError:
    return ValueError(
        f"the SiLU base term has derivatives up to order {MAX_SILU_DERIVATIVE}, got {derivative}"
    )
