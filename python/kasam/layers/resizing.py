"""Changes a parameter's shape in place, without leaving optimisers a state of the old shape.

Fused optimisers do not check their state's shape, and would write past its end. A parameter does
not know its optimisers, so a hook on all their steps finds them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from kasam_ops.torch_internals import forget_parameter_count

# By the parameter's id, since a weak reference to it would break `swap_tensors`.
_former_shapes: dict[int, set[torch.Size]] = {}


@torch.no_grad()
def resize(tensor: Tensor, values: Tensor) -> None:
    """Gives a parameter or buffer values of another shape. Optimisers still hold it afterwards."""
    if isinstance(tensor, nn.Parameter):
        _install_hook()
        _former_shapes.setdefault(id(tensor), set()).add(tensor.shape)
    # Unlike assigning to `.data`, `set_` makes autograd forget the old shape.
    tensor.grad = None
    tensor.set_(values.contiguous())  # type: ignore[call-overload]


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_drop_stale_state)


def _drop_stale_state(optimizer: Optimizer, *_: object) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    resized = [weight for weight in weights if id(weight) in _former_shapes]
    if resized and isinstance(optimizer, torch.optim.LBFGS):
        # Its history is of all the parameters end to end.
        forget_parameter_count(optimizer)
        direction = optimizer.state[weights[0]].get("d")
        count = sum(each.numel() * (2 if each.is_complex() else 1) for each in weights)
        if direction is not None and len(direction) != count:
            optimizer.state.clear()
        return
    for weight in resized:
        if any(_is_stale(value, weight) for value in optimizer.state.get(weight, {}).values()):
            optimizer.state[weight] = _new_state(optimizer, weight)


def _new_state(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    """Empty, unless the optimiser cannot make one weight's state at a later step."""
    if isinstance(optimizer, torch.optim.Adagrad):
        return dict(torch.optim.Adagrad([weight], **optimizer.defaults).state[weight])
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["fused"]:
        return {"momentum_buffer": torch.zeros_like(weight)}
    return {}


def _is_stale(value: object, weight: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.dim() != weight.dim() or value.shape == weight.shape:
        return False

    def fits(shape: torch.Size) -> bool:
        # Adafactor keeps means over an axis.
        sizes = zip(value.shape, shape, strict=False)
        return all(own in (1, size) for own, size in sizes)

    former = _former_shapes[id(weight)]
    return value.shape in former or (any(map(fits, former)) and not fits(weight.shape))
