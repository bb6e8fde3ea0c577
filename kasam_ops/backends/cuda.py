"""The "cuda" back end: the CUDA kernels in csrc/cuda, on the tensors' device and torch's stream."""

import importlib
from typing import Any

import torch
from torch import Tensor

from kasam_ops.checks import DTYPES
from kasam_ops.spec import Call
from kasam_ops.torch_internals import current_stream_handle


def _allocate(like: Tensor, size: int) -> Tensor:
    """Scratch from torch's allocator, which knows about streams and graph capture."""
    return like.new_empty(size, dtype=torch.uint8)


try:
    _extension: Any = importlib.import_module("kasam_ops._cuda")
except ImportError as error:
    _extension = None
    _missing = f"the CUDA kernels are not built ({error}); put nvcc on PATH and reinstall kasam"
else:
    _extension.initialize(DTYPES, _allocate)


def unavailable(device: torch.device) -> str | None:
    if _extension is None:
        return _missing
    if device.type != "cuda":
        return "it takes CUDA tensors"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    try:
        _extension.probe(torch.cuda.current_device() if device.index is None else device.index)
    except RuntimeError as error:
        return (
            f"{error}; the CUDA kernels need compute capability 8.0 or later, and a driver as "
            "recent as the nvcc that built them"
        )
    return None


def forward(call: Call, bounds: Tensor | None, x: Tensor, *tensors: Tensor | None) -> None:
    device = x.get_device()
    _extension.forward(call, bounds, x, *tensors, device, current_stream_handle(device))


def backward(call: Call, bounds: Tensor | None, x: Tensor, *tensors: Tensor | None) -> None:
    device = x.get_device()
    _extension.backward(call, bounds, x, *tensors, device, current_stream_handle(device))
