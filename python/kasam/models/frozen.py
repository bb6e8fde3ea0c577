"""A model's memory of what it has learned."""

import copy

from torch import nn


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that takes no gradients. `model` is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return copy.deepcopy(model).requires_grad_(False).eval()
