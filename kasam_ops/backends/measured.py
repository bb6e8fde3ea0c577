"""Where "auto" prefers the CUDA kernels to Triton's.

cuda_wins.json maps a card's name to the workloads on which CUDA was measured to be faster, and
those to the speed-up. scripts/measure_cuda_wins.py writes it.
"""

import functools
import json
import math
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal

import torch

from kasam_ops.backends import Backend
from kasam_ops.spec import Call

TABLE = Path(__file__).with_name("cuda_wins.json")
Pass = Literal["forward", "backward"]


def read_table() -> dict[str, dict[str, float]]:
    return dict(json.loads(TABLE.read_text()))


@functools.lru_cache(maxsize=1024)
def workload(
    which: Pass,
    order: int,
    groups: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    tf32: bool,
    weight_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
) -> str:
    """A key of the table. `dtypes` are x's and y's. Sizes go to the nearest power of two."""
    *edges, num_basis, outputs = weight_shape
    sizes = {
        "rows": math.prod(y_shape) // outputs,
        "groups": groups,
        "edges": math.prod(edges),
        "outputs": outputs // groups,
        "K": num_basis,
    }
    types = "->".join(str(each).removeprefix("torch.") for each in dtypes)
    rounded = [f"{name}={2 ** round(math.log2(size))}" for name, size in sizes.items()]
    return " ".join([which, types, f"{tf32=}", f"{order=}", f"axes={len(edges) - 1}", *rounded])


def allows_tf32() -> bool:
    """Triton's float32 kernels are different ones when it does."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class ByShape:
    """A back end that is `winner` on the workloads in `wins`, and `usual` on all others."""

    def __init__(self, wins: Container[str], winner: Backend, usual: Backend) -> None:
        self.wins, self.winner, self.usual = wins, winner, usual

    def unavailable(self, device: torch.device) -> str | None:
        return self.usual.unavailable(device) or self.winner.unavailable(device)

    def forward(self, call: Call, *tensors: Any) -> None:
        _, x, _, weight, _, _, y = tensors
        self._choose("forward", call, x, weight, y).forward(call, *tensors)

    def backward(self, call: Call, *tensors: Any) -> None:
        _, x, _, weight, _, grad, *_ = tensors
        self._choose("backward", call, x, weight, grad).backward(call, *tensors)

    def _choose(
        self, which: Pass, call: Call, x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor
    ) -> Backend:
        spec, dtypes = call.spec, (x.dtype, y.dtype)
        key = workload(which, spec.order, spec.groups, dtypes, allows_tf32(), weight.shape, y.shape)
        return self.winner if key in self.wins else self.usual
