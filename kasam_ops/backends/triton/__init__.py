"""The "triton" back end: fused kernels for NVIDIA cards, compiled on first use."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from kasam_ops.spec import Call

_INSTALLED = importlib.util.find_spec("triton") is not None
if _INSTALLED:
    from kasam_ops.backends.triton import launch, plan, tiles


def unavailable(device: torch.device) -> str | None:
    if not _INSTALLED:
        return "Triton is not installed; install a CUDA build of torch for Linux, or kasam[triton]"
    return launch.unavailable(device)


def forward(call: Call, *tensors: Any) -> None:
    _run(plan.forward, call, tensors)


def backward(call: Call, *tensors: Any) -> None:
    _run(plan.backward, call, tensors)


def _run(planner: Any, call: Call, tensors: tuple[Tensor, ...]) -> None:
    index = tensors[1].get_device()
    allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    with torch.cuda.device(index):
        planner(tiles.card_at(index), call, allow_tf32, *launch.describe(tensors))(*tensors)
