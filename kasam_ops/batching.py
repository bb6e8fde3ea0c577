"""`vmap`'s rules. Each takes tensors with its axis at `dims`, and returns results with theirs.

The axis folds into the rows when all instances share their parameters, and into the groups
otherwise, so it is always one kernel call.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops.spec import ONLY_X, Call, Wanted

# The axis of each argument, and of each gradient, that runs over the groups.
_FORWARD_GROUP_AXES = (1, 1, 1, -1, 0, 0)
_BACKWARD_GROUP_AXES = (1, 1, 1, -1, 0, 1)
_GRADIENT_GROUP_AXES = (1, -1, 0, 0)
Batched = tuple[Tensor, int] | None


def forward(count: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call) -> list[Batched]:
    if all(dims[shared] is None for shared in (0, 3, 4, 5)):
        folded = _fold_all(tensors, dims, (None, 0, 0, None, None, None), count)
        y = kasam_ops.routing.forward(call, *folded)
        return [(y.unflatten(0, (count, _size(tensors[1], dims[1], 0))), 0)]
    folded = _fold_all(tensors, dims, _FORWARD_GROUP_AXES, count)
    y = kasam_ops.routing.forward(call.regrouped(call.spec.groups * count), *folded)
    return [_unfold(y, 1, count, _size(tensors[3], dims[3], -1))]


def backward(
    count: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call, wanted: Wanted
) -> list[Batched]:
    if not all(dims[shared] is None for shared in (0, 3, 4)):
        return _backward_by_groups(count, dims, tensors, call, wanted)
    results: list[Batched] = [None] * 4
    if any(wanted[1:]):
        # These gradients do not depend on the weights, so each instance needs no copy of them.
        hollow = [
            each.new_zeros(()).expand_as(each) if index in (3, 4) and each is not None else each
            for index, each in enumerate(tensors)
        ]
        results = _backward_by_groups(count, dims, hollow, call, wanted._replace(x=False))
    if wanted.x:
        folded = _fold_all(tensors, dims, (None, 0, 0, None, None, 0), count)
        grad_x: Any = kasam_ops.routing.backward(call, ONLY_X, *folded)[0]
        results[0] = grad_x.unflatten(0, (count, _size(tensors[1], dims[1], 0))), 0
    return results


def _backward_by_groups(
    count: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call, wanted: Wanted
) -> list[Batched]:
    folded = _fold_all(tensors, dims, _BACKWARD_GROUP_AXES, count)
    gradients = kasam_ops.routing.backward(
        call.regrouped(call.spec.groups * count), wanted, *folded
    )
    sizes = [_size(tensors[1], dims[1], 1), *[_size(tensors[3], dims[3], -1)] * 3]
    return [
        None if gradient is None else _unfold(gradient, axis, count, size)
        for gradient, axis, size in zip(gradients, _GRADIENT_GROUP_AXES, sizes, strict=True)
    ]


def _size(tensor: Tensor, dim: int | None, axis: int) -> int:
    """An instance's length along `axis`. There may be no instances to divide a result by."""
    return [size for index, size in enumerate(tensor.shape) if index != dim][axis]


def _fold_all(
    tensors: Sequence[Any], dims: Sequence[Any], axes: tuple[int | None, ...], count: int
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


def _unfold(tensor: Tensor, axis: int, count: int, size: int) -> tuple[Tensor, int]:
    axis %= tensor.dim()
    return tensor.unflatten(axis, (count, size)), axis
