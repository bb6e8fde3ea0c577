"""Resizes parameters together with the state that optimisers keep for them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kasam.layers.resizing import resize

Optimizers = Optimizer | Iterable[Optimizer] | None


class Resizing:
    """Gathers changes of shape, which can fail, and then applies them all, which cannot."""

    def __init__(self, optimizers: Optimizers) -> None:
        several = isinstance(optimizers, Iterable)
        listed: Any = optimizers if several else [] if optimizers is None else [optimizers]
        self._optimizers: list[Optimizer] = list(listed)
        for each in self._optimizers:
            if not isinstance(each, Optimizer):
                raise TypeError(f"optimizer must be a torch optimiser, got {type(each).__name__}")
        self._values: dict[Tensor, Tensor] = {}
        self._states: dict[tuple[Optimizer, Tensor], dict[str, Any]] = {}

    def change(self, tensor: Tensor, axis: int, transform: Callable[[Tensor], Tensor]) -> None:
        """Plans for `transform`, which resizes `axis`, to act on a tensor and on its state."""
        before = self._values.get(tensor, tensor.detach())
        self._values[tensor] = transform(before)

        def carried(value: Any) -> Any:
            # Step counts, and Adafactor's means over this axis, do not run along it.
            if not isinstance(value, Tensor) or value.dim() != before.dim():
                return value
            if value.shape[axis] != before.shape[axis]:
                return value
            if value.is_sparse:
                return transform(value.to_dense()).to_sparse(value.sparse_dim())
            return transform(value).contiguous()

        for optimizer in self._optimizers:
            state = self._states.get((optimizer, tensor), optimizer.state.get(tensor))
            if state and not isinstance(optimizer, torch.optim.LBFGS):
                self._states[optimizer, tensor] = {key: carried(state[key]) for key in state}

    def apply(self) -> None:
        for tensor, values in self._values.items():
            resize(tensor, values)
        for (optimizer, tensor), state in self._states.items():
            optimizer.state[tensor] = state
