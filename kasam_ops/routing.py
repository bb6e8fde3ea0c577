"""Sends each call by the cheapest way that PyTorch's current state allows.

No one mechanism serves everywhere. A registered op costs tens of microseconds and has no
forward mode; a `setup_context` Function is as slow, and wrong under nested forward mode; a
plain Function is quick, but neither `torch.func` nor the compiler takes it.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kasam_ops import autograd, kernels, library, transforms
from kasam_ops import torch_internals as internals
from kasam_ops.backends import dense, portable
from kasam_ops.spec import Call, Gradients, Wanted


class Route(enum.IntEnum):
    KERNEL = 0
    AUTOGRAD = 1
    TRANSFORM = 2
    REGISTERED_OP = 3
    STOCK_OPS = 4


def choose_route(tensors: tuple[Tensor | None, ...]) -> Route:
    if torch.compiler.is_compiling():
        if (
            torch.compiler.is_exporting()
            or internals.is_transforming()
            or internals.is_forward_mode()
        ):
            return Route.STOCK_OPS
        return Route.REGISTERED_OP
    if internals.is_forward_mode() or internals.is_jit_tracing():
        return Route.STOCK_OPS
    if internals.is_transforming():
        return Route.TRANSFORM if internals.transforms_can_run_fused() else Route.STOCK_OPS
    if not internals.are_plain(tensors):
        return Route.REGISTERED_OP
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return Route.AUTOGRAD
    return Route.KERNEL


def forward(call: Call, *tensors: Any) -> Tensor:
    """The differentiable form of `kernels.forward`, with the same arguments."""
    if call.backend == "reference":
        return dense.evaluate(call, *tensors)
    return _FORWARD[choose_route(tensors)](call, *tensors)


def backward(call: Call, wanted: Wanted, *tensors: Any) -> Gradients:
    """The differentiable form of `kernels.backward`, with the same arguments."""
    return _BACKWARD[choose_route(tensors)](call, wanted, *tensors)


_FORWARD: tuple[Callable[..., Tensor], ...] = (
    kernels.forward,
    autograd.Forward.apply,
    transforms.Forward.apply,
    library.forward,
    portable.evaluate,
)
_BACKWARD: tuple[Callable[..., Gradients], ...] = (
    kernels.backward,
    autograd.Backward.apply,
    transforms.Backward.apply,
    library.backward,
    portable.gradients,
)
