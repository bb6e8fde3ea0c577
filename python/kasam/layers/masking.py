"""Keeps pruned edges at zero, without slowing the forward pass.

The stored weights of a pruned edge are zero, so the forward pass needs no mask. Training could
move them in two ways: through the gradient, which a hook on the parameter masks, and through
momentum that an optimiser gathered before pruning, which a hook on optimisers' steps takes back.
"""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from kasam_ops.torch_internals import are_plain

if TYPE_CHECKING:
    from kasam.layers.base import SplineLayer


class _Watch:
    def __init__(self) -> None:
        # By the parameter's id, since a weak reference to it would break `swap_tensors`.
        self.hooked: dict[int, RemovableHandle] = {}
        self.settled: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # with their momentum erased


_watched: "weakref.WeakKeyDictionary[SplineLayer, _Watch]" = weakref.WeakKeyDictionary()


def operands(layer: "SplineLayer") -> list[Tensor]:
    """A pruned layer's weights for one call, which give its pruned edges no gradient."""
    pairs = layer.masked_weights()
    if not torch.is_grad_enabled():
        return [weight for weight, _ in pairs]
    if not torch.compiler.is_compiling():
        _hook_parameters(layer, pairs)
    # Any other tensor, such as one from `torch.func`, has no hook.
    return [weight if isinstance(weight, nn.Parameter) else weight * kept for weight, kept in pairs]


def _hook_parameters(layer: "SplineLayer", pairs: list[tuple[Tensor, Tensor]]) -> None:
    hooked = (_watched.get(layer) or _watched.setdefault(layer, _Watch())).hooked
    for index, (weight, _) in enumerate(pairs):
        handle = hooked.get(id(weight))
        if handle is not None and handle.hooks_dict_ref() is not None:
            continue
        if isinstance(weight, nn.Parameter) and not weight.is_inference():
            hook = functools.partial(_mask_gradient, weakref.ref(layer), index)
            # A frozen weight may be thawed later, but takes no hook while it is frozen.
            trained = weight.requires_grad
            hooked[id(weight)] = weight.requires_grad_().register_hook(hook)
            weight.requires_grad_(trained)


def _mask_gradient(owner: "weakref.ref[SplineLayer]", index: int, grad: Tensor | None) -> Any:
    layer = owner()
    if layer is None or layer.edge_mask is None or grad is None:
        return grad
    return masked(grad, layer.masked_weights()[index][1])


def masked(tensor: Tensor, kept: Tensor) -> Tensor:
    """A dense or sparse tensor with zeros wherever `kept` is False."""
    if not tensor.is_sparse:
        return torch.where(kept, tensor, 0)
    tensor = tensor.coalesce()
    rows = tensor.indices()
    values = torch.where(kept.expand(tensor.shape)[rows.unbind()], tensor.values(), 0)
    return torch.sparse_coo_tensor(
        rows, values, tensor.shape, is_coalesced=True, check_invariants=False
    )


def watch(layer: "SplineLayer") -> None:
    """Has every optimiser leave the layer's pruned edges at zero, from now on."""
    _install_hook()
    _hook_parameters(layer, layer.masked_weights())
    _watched[layer].settled.clear()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


@torch.no_grad()
def _after_step(optimizer: Optimizer, *_: object) -> None:
    pruned = [each for each in list(_watched.items()) if each[0].edge_mask is not None]
    if not pruned:
        return
    trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for layer, record in pruned:
        for weight, kept in layer.masked_weights():
            if id(weight) not in trained or weight.grad is None or not are_plain((weight,)):
                continue
            # A sparse step must not visit the whole weight, so its momentum is erased once.
            if weight.grad.is_sparse:
                if optimizer in record.settled:
                    continue
                record.settled.add(optimizer)
                for value in optimizer.state.get(weight, {}).values():
                    if isinstance(value, Tensor) and value.shape == weight.shape:
                        value.copy_(masked(value, kept))
            weight.masked_fill_(~kept, 0)
