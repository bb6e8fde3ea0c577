"""Sends each call by the cheapest way that PyTorch's current state allows.

No one mechanism serves everywhere. A registered op costs tens of microseconds and has no
forward mode; a plain Function is quick, but neither `torch.func` nor the compiler takes it.
"""

from collections.abc import Callable, Sequence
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
DUAL = Route(*map(internals.eager_apply, (autograd.DualForward, autograd.DualBackward)))
TRANSFORM = Route(transforms.forward, transforms.backward)
REGISTERED_OP = Route(library.forward, library.backward)
STOCK_OPS = Route(portable.evaluate, portable.gradients)


def choose_route(tensors: tuple[Tensor | None, ...]) -> Route:
    compiling = torch.compiler.is_compiling()
    if compiling and internals.is_exporting():
        return STOCK_OPS
    if torch.compiler.is_dynamo_compiling():
        # The operator hands itself to TRANSFORM, but would drop a dual tensor's tangent.
        dual = internals.is_forward_mode() and not internals.is_transforming()
        return STOCK_OPS if dual else REGISTERED_OP
    if internals.is_jit_tracing():
        return STOCK_OPS
    if internals.is_transforming():
        return TRANSFORM if internals.transforms_can_run_fused() else STOCK_OPS
    plain = not compiling and internals.are_plain(tensors)
    if has_tangents(tensors):
        return DUAL if plain else STOCK_OPS
    if not plain:
        return REGISTERED_OP
    return AUTOGRAD if autograd.is_recording(tensors) else KERNEL


def has_tangents(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a call on these tensors has to pass a dual tensor's tangent on."""
    is_open = internals.is_forward_mode() or library.in_graph.get()
    return is_open and any(map(internals.may_be_dual, tensors))


def forward(call: Call, *tensors: Any) -> Tensor:
    """The differentiable form of `kernels.forward`, with the same arguments."""
    # Checked here, where each transform's level passes: `vmap` hides `requires_grad`.
    if tensors[0] is not None and tensors[0].requires_grad and torch.is_grad_enabled():
        raise ValueError("the grid gets no gradient, but it requires one: detach it")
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
        and (route is TRANSFORM or route is DUAL or internals.is_batched(tensors[5]))
    ):
        call = kernels.with_dense_gradient(call)  # PyTorch has no batched or dual sparse tensor
    return route.backward(call, wanted, *tensors)
