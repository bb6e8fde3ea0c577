"""The processes that torchrun starts. Without torchrun there is one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


class Processes(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    def from_first(self, make: Callable[[], Value]) -> Value:
        """Calls `make` in the first process alone, so that no other needs its files."""
        box: list[Any] = [make() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Processes]:
    """Joins torchrun's group, with one accelerator for each process."""
    if not dist.is_torchelastic_launched():
        yield Processes(device)
        return
    if device.type != "cpu":
        if device.index is not None:
            raise ValueError(f"torchrun picks each process's device: use {device.type} alone")
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Processes(device, dist.get_rank(), dist.get_world_size())
        dist.barrier()  # gloo can abort a process that exits straight after a collective
    finally:
        dist.destroy_process_group()
