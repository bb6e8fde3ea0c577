"""Keeps the ranks of a process group in step while a tool changes their copies of a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """The processes that must come to the same result: all of a process group, or this one."""

    def __init__(self, module: nn.Module, sync: bool) -> None:
        self.active = sync and dist.is_available() and dist.is_initialized()
        self.group = unwrapped(module)[1]

    def reduce(self, tensor: Tensor, how: str = "SUM") -> Tensor:
        """The SUM or the MAX of every rank's `tensor`."""
        if self.active:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor, getattr(dist.ReduceOp, how), self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        if not self.active:
            return [value]
        values = [value] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises on every rank if the block raises on any, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(str(error) or repr(error))
            raise
        for rank, message in enumerate(self.gather("")):
            if message:
                raise ValueError(f"on rank {rank}, {message}")


def unwrapped(module: nn.Module) -> tuple[nn.Module, Any]:
    """The module inside DistributedDataParallel, whose calls talk to other ranks, and its group."""
    # torch.compile's wrapper has the wrapped module as its only child.
    children = list(module.children())
    compiled = len(children) == 1 and type(module).__name__ == "OptimizedModule"
    outer = children[0] if compiled else module
    if isinstance(outer, nn.parallel.DistributedDataParallel):
        return outer.module, outer.process_group
    return module, None
