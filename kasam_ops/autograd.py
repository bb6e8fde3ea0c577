"""The autograd Functions. They are of the old kind, without `setup_context`, which is quicker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kasam_ops import derivatives, kernels
from kasam_ops.spec import Call, Gradients, Wanted
from kasam_ops.torch_internals import SingleLevelFunction, will_use_gradient


class Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, bounds: Tensor | None, *tensors: Any) -> Tensor:
        Forward.save(ctx, call, bounds, tensors)
        return kernels.forward(call, bounds, *tensors)

    @staticmethod
    def save(ctx: Any, call: Call, bounds: Tensor | None, tensors: Sequence[Any]) -> None:
        # Bounds skip the version check: DistributedDataParallel rewrites buffers, with the
        # same values, at every forward pass.
        ctx.call, ctx.bounds, ctx.has_bias = call, bounds, tensors[4] is not None
        ctx.save_for_backward(*tensors[:4])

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
        Backward.save(ctx, call, bounds, tensors)
        return kernels.backward(call, wanted, bounds, *tensors)

    @staticmethod
    def save(ctx: Any, call: Call, bounds: Tensor | None, tensors: Sequence[Any]) -> None:
        ctx.call, ctx.bounds = call, bounds
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        needs = _really_needed(ctx, [each is not None for each in saved])
        gradients = derivatives.of_backward(ctx.call, (ctx.bounds, *saved), needs, cotangents)
        return None, None, None, *gradients


class DualForward(Forward):
    """With forward mode too. Its backward pass sees the tangents, as a stock operator's does."""

    @staticmethod
    def forward(ctx: Any, call: Call, bounds: Tensor | None, *tensors: Any) -> Tensor:
        ctx.save_for_forward(*tensors[:4])
        ctx.set_materialize_grads(False)
        return Forward.forward(ctx, call, bounds, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * 7 if grad is None else Forward.backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        return derivatives.forward_tangent(ctx.call, (ctx.bounds, *ctx.saved_tensors), tangents[1:])


class DualBackward(Backward):
    @staticmethod
    def forward(
        ctx: Any, call: Call, wanted: Wanted, bounds: Tensor | None, *tensors: Any
    ) -> Gradients:
        ctx.wanted = wanted
        ctx.save_for_forward(*tensors)
        gradients = Backward.forward(ctx, call, wanted, bounds, *tensors)
        ctx.zeros = [
            None if each is None else each.new_zeros(()).expand_as(each) for each in gradients
        ]
        return gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        tensors = (ctx.bounds, *ctx.saved_tensors)
        found = derivatives.backward_tangents(ctx.call, ctx.wanted, tensors, tangents[2:])
        # Autograd wants a tangent for every result.
        return tuple(
            zero if each is None else each for each, zero in zip(found, ctx.zeros, strict=True)
        )


class _RecordedForward(SingleLevelFunction):
    """Puts results that are already computed on the graph. `done` is (call, results)."""

    backward = staticmethod(Forward.backward)

    @staticmethod
    def forward(ctx: Any, done: Any, bounds: Tensor | None, *tensors: Any) -> Any:
        call, results = done
        Forward.save(ctx, call, bounds, tensors)
        return tuple(results)


class _RecordedBackward(SingleLevelFunction):
    backward = staticmethod(Backward.backward)

    @staticmethod
    def forward(ctx: Any, done: Any, wanted: Wanted, bounds: Tensor | None, *tensors: Any) -> Any:
        call, results = done
        Backward.save(ctx, call, bounds, tensors)
        return tuple(results)


record_forward: Callable[..., Any] = _RecordedForward.apply  # type: ignore[attr-defined]
record_backward: Callable[..., Any] = _RecordedBackward.apply  # type: ignore[attr-defined]


def is_recording(tensors: Sequence[Tensor | None]) -> bool:
    """Whether autograd needs a node for an operator on these tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _really_needed(ctx: Any, given: Sequence[bool]) -> list[bool]:
    """Which of the last arguments' gradients this pass will use.

    `needs_input_grad` is true for the weights even in `autograd.grad(y, x)`, where their
    gradient would be computed and dropped.
    """
    edges = list(ctx.next_functions)  # one for each argument that is a tensor
    return [present and will_use_gradient(edges.pop()[0]) for present in reversed(given)][::-1]
