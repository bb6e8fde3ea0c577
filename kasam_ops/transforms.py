"""The autograd Functions for `torch.func`'s `vmap` and reverse mode.

`vmap` folds its axis into the rows when all instances share their parameters, and into the
groups otherwise, so it is always one kernel call.
"""

from typing import Any

import torch
from torch import Tensor

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops import derivatives
from kasam_ops.spec import Call, Gradients, Wanted

# The axis of each argument, and of each gradient, that runs over the groups.
_FORWARD_GROUP_AXES = (1, 1, 1, -1, 0, 0)
_BACKWARD_GROUP_AXES = (1, 1, 1, -1, 0, 1)
_GRADIENT_GROUP_AXES = (1, -1, 0, 0)


class Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *tensors: Any) -> Tensor:
        return kasam_ops.routing.forward(call, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:6])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        return None, None, *derivatives.of_forward(ctx.call, ctx.saved_tensors, needs, grad)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: Call, *tensors: Any) -> tuple[Tensor, int]:
        count, dims = info.batch_size, in_dims[1:]
        if all(dims[shared] is None for shared in (0, 3, 4, 5)):
            folded = _fold_all(tensors, dims, (None, 0, 0, None, None, None), count)
            y = kasam_ops.routing.forward(call, *folded)
            return y.unflatten(0, (count, _rows(tensors[1], dims[1]))), 0
        folded = _fold_all(tensors, dims, _FORWARD_GROUP_AXES, count)
        y = kasam_ops.routing.forward(call.regrouped(call.spec.groups * count), *folded)
        return _unfold(y, 1, count)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, wanted: Wanted, *tensors: Any) -> Gradients:
        return kasam_ops.routing.backward(call, wanted, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        gradients = derivatives.of_backward(ctx.call, ctx.saved_tensors, needs, cotangents)
        return None, None, None, *gradients

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], call: Call, wanted: Wanted, *tensors: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        count, dims = info.batch_size, in_dims[2:]
        if not any(wanted[1:]) and all(dims[shared] is None for shared in (0, 3, 4)):
            folded = _fold_all(tensors, dims, (None, 0, 0, None, None, 0), count)
            grad_x: Any = kasam_ops.routing.backward(call, wanted, *folded)[0]
            grad_x = grad_x.unflatten(0, (count, _rows(tensors[1], dims[1])))
            return (grad_x, None, None, None), (0, None, None, None)
        folded = _fold_all(tensors, dims, _BACKWARD_GROUP_AXES, count)
        regrouped = call.regrouped(call.spec.groups * count)
        gradients = kasam_ops.routing.backward(regrouped, wanted, *folded)
        pairs = [
            (None, None) if gradient is None else _unfold(gradient, axis, count)
            for gradient, axis in zip(gradients, _GRADIENT_GROUP_AXES, strict=True)
        ]
        return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def _rows(x: Tensor, dim: int | None) -> int:
    return x.shape[1 if dim == 0 else 0]


def _fold_all(
    tensors: tuple[Any, ...], dims: tuple[Any, ...], axes: tuple[int | None, ...], count: int
) -> list[Tensor | None]:
    """Merges vmap's axis into each tensor's entry of `axes`, as the slower index."""
    folded = []
    for tensor, dim, axis in zip(tensors, dims, axes, strict=True):
        if tensor is not None and axis is not None:
            if dim is None:
                tensor, dim = tensor.expand(count, *tensor.shape), 0
            axis %= tensor.dim() - 1
            tensor = tensor.movedim(dim, axis).flatten(axis, axis + 1)
        folded.append(tensor)
    return folded


def _unfold(tensor: Tensor, axis: int, count: int) -> tuple[Tensor, int]:
    axis %= tensor.dim()
    return tensor.unflatten(axis, (count, tensor.shape[axis] // count)), axis
