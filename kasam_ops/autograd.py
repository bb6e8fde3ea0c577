"""The quick autograd Functions for eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kasam_ops import derivatives, kernels
from kasam_ops.spec import Call, Gradients, Wanted
from kasam_ops.torch_internals import will_use_gradient


class Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, bounds: Tensor | None, *tensors: Any) -> Tensor:
        # Bounds skip the version check: DistributedDataParallel rewrites buffers, with the
        # same values, at every forward pass.
        ctx.call, ctx.bounds, ctx.has_bias = call, bounds, tensors[4] is not None
        ctx.save_for_backward(*tensors[:4])
        return kernels.forward(call, bounds, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        needs = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            needs = _really_needed(ctx, [each is not None for each in saved] + [ctx.has_bias])
        return None, None, *derivatives.of_forward(ctx.call, (ctx.bounds, *saved), needs, grad)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, wanted: Wanted, bounds: Tensor | None, *tensors: Any
    ) -> Gradients:
        ctx.call, ctx.bounds = call, bounds
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return kernels.backward(call, wanted, bounds, *tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        needs = _really_needed(ctx, [each is not None for each in saved])
        gradients = derivatives.of_backward(ctx.call, (ctx.bounds, *saved), needs, cotangents)
        return None, None, None, *gradients


def _really_needed(ctx: Any, given: Sequence[bool]) -> list[bool]:
    """Which of the last arguments' gradients this pass will use.

    `needs_input_grad` is true for the weights even in `autograd.grad(y, x)`, where their
    gradient would be computed and dropped.
    """
    edges = list(ctx.next_functions)  # one for each argument that is a tensor
    return [present and will_use_gradient(edges.pop()[0]) for present in reversed(given)][::-1]
