"""Sends each call by the cheapest way that PyTorch's current state allows.

No one mechanism serves everywhere. A registered op costs tens of microseconds and has no
forward mode; a `setup_context` Function is as slow, and wrong under nested forward mode; a
plain Function is quick, but neither `torch.func` nor the compiler takes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kasam_ops import autograd, kernels, library, transforms
from kasam_ops import torch_internals as internals
from kasam_ops.backends import dense, portable
from kasam_ops.spec import Call, Gradients, Wanted


class Route(NamedTuple):
    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients]


KERNEL = Route(kernels.forward, kernels.backward)
AUTOGRAD = Route(internals.eager_apply(autograd.Forward), internals.eager_apply(autograd.Backward))
TRANSFORM = Route(transforms.Forward.apply, transforms.Backward.apply)
REGISTERED_OP = Route(library.forward, library.backward)
STOCK_OPS = Route(portable.evaluate, portable.gradients)


def choose_route(tensors: tuple[Tensor | None, ...]) -> Route:
    if torch.compiler.is_compiling():
        if internals.is_exporting() or internals.is_transforming() or internals.is_forward_mode():
            return STOCK_OPS
        return REGISTERED_OP
    if internals.is_forward_mode() or internals.is_jit_tracing():
        return STOCK_OPS
    if internals.is_transforming():
        return TRANSFORM if internals.transforms_can_run_fused() else STOCK_OPS
    if not internals.are_plain(tensors):
        return REGISTERED_OP
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return AUTOGRAD
    return KERNEL


def forward(call: Call, *tensors: Any) -> Tensor:
    """The differentiable form of `kernels.forward`, with the same arguments."""
    if call.backend == "reference":
        return dense.evaluate(call, *tensors)
    if call.spec.sparse and not tensors[3].is_leaf:
        call = kernels.with_dense_gradient(call)  # few operators can pass a sparse one on
    return choose_route(tensors).forward(call, *tensors)


def backward(call: Call, wanted: Wanted, *tensors: Any) -> Gradients:
    """The differentiable form of `kernels.backward`, with the same arguments."""
    route = choose_route(tensors)
    if (
        call.spec.sparse
        and wanted.weight
        and (route is TRANSFORM or internals.is_batched(tensors[5]))
    ):
        call = kernels.with_dense_gradient(call)  # PyTorch cannot batch a sparse tensor
    return route.backward(call, wanted, *tensors)
