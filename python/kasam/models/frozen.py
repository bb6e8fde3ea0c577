"""A model's memory of what it has learned."""

import copy

from torch import Tensor, nn


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that takes no gradients. `model` is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    # torch's pruning and weight_norm keep a computed weight, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed).requires_grad_(False).eval()
