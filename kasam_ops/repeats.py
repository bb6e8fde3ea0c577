"""Lets an eager call skip the checks and the routing that a call just like it has passed.

For one sample they cost more than the kernel. Only shapes, types and PyTorch's state are
remembered, never a tensor or its values.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kasam_ops import kernels, routing
from kasam_ops import torch_internals as internals
from kasam_ops.backends import choice, select
from kasam_ops.spec import Call, Spec

_MOST_SHAPES = 1024
_MOST_VARIANTS = 4
# A guard takes neither None nor the same tensor twice.
_ABSENT = [torch.empty(0, dtype=torch.int8, device="cpu") for _ in range(5)]


@dataclasses.dataclass(frozen=True, slots=True)
class _Known:
    matches: Callable[..., bool]
    call: Call
    requires_grad: bool
    device: torch.device
    width: int  # of y, if it is a matrix that a kernel fills; otherwise 0


_known: dict[tuple[Spec, torch.Size], tuple[_Known, ...]] = {}


def run(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
    derivative: int,
) -> Tensor | None:
    """y, if the call differs from a remembered one only in its values and its batch size."""
    if is_compiling() or type(weight) not in internals.PLAIN_TYPES:
        return None
    for known in _known.get((spec, weight.shape), ()):
        call = known.call
        if (
            known.matches(
                x,
                weight,
                _ABSENT[2] if bounds is None else bounds,
                _ABSENT[3] if base is None else base,
                _ABSENT[4] if bias is None else bias,
            )
            and call.derivative == derivative
            and call.backend == choice.name
            and not internals.is_watched()
        ):
            if known.requires_grad and torch.is_grad_enabled():
                return routing.AUTOGRAD.forward(call, bounds, x, None, weight, base, bias)
            if not (known.width and (rows := x.shape[0])):
                return kernels.forward(call, bounds, x, None, weight, base, bias)
            y = x.new_empty(rows, known.width)
            select(call.backend, known.device).forward(call, bounds, x, None, weight, base, bias, y)
            return y
    return None


def remember(call: Call, bounds: Tensor | None, x: Tensor, weight: Tensor, *rest: Any) -> None:
    """Notes a call that has run, if it was plain and eager. `rest` is (base, bias)."""
    tensors = (x, weight, bounds, *rest)
    route = routing.choose_route(tensors)
    if route is not routing.KERNEL and route is not routing.AUTOGRAD:
        return
    # The guard sees neither autocast's dtype nor what decides whether a gradient is sparse.
    if call.backend == "reference" or call.spec.sparse or internals.any_autocast_enabled():
        return
    if bounds is not None and bounds.requires_grad:
        return  # refused once gradients are on, which the guard does not see
    if len(_known) >= _MOST_SHAPES:
        _known.clear()
    present = [_ABSENT[index] if each is None else each for index, each in enumerate(tensors)]
    requires_grad = any(each.requires_grad for each in present)
    width = weight.shape[-1] if x.dim() == 2 and weight.numel() and not x.is_meta else 0
    entry = _Known(internals.guard(*present), call, requires_grad, x.device, width)
    key = call.spec, weight.shape
    _known[key] = (entry, *_known.get(key, ())[: _MOST_VARIANTS - 1])
