"""Starts kernels with as little Python as Triton allows."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kasam_ops.backends.triton.layout import INTERPRETED

# Shape, strides, dtype and misalignment: all that Triton specialises a kernel on.
Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]


def unavailable(device: torch.device) -> str | None:
    if device.type == "cpu" and INTERPRETED:
        return None
    if device.type != "cuda":
        return "it takes CUDA tensors, or CPU tensors if TRITON_INTERPRET=1 is set at start-up"
    if torch.version.hip or not torch.cuda.is_available():
        return "it needs an NVIDIA card and a CUDA build of torch"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a card of compute capability 8.0 or higher"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds a C stub here, and that can fail in many ways
        return f"Triton could not start ({error}); it needs a C compiler and Python's headers"
    return None


def describe(tensors: Iterable[Tensor | None]) -> list[Description | None]:
    return [
        None if each is None else (each.shape, each.stride(), each.dtype, each.data_ptr() % 16)
        for each in tensors
    ]


def loop_bound(count: int) -> Any:
    """A loop's length as a kernel argument. Triton 3.6 interprets only constant ones."""
    return tl.constexpr(count) if INTERPRETED else count


class Launch:
    """A kernel with all its arguments but the leading tensors, whose descriptions never change.

    That lets every call after the first skip Triton's search for the right compilation.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int],
        warps: int,
        stages: int,
        *arguments: Any,
        entry: str = "",
    ) -> None:
        self.kernel, self.grid, self.arguments = kernel, (*grid, 1), arguments
        self.warps, self.stages = warps, stages
        self.entry = entry  # the tile's name in the table
        self.compiled: Any = None
        self._runner: Any = None

    @property
    def options(self) -> dict[str, Any]:
        # Triton 3.9 warns unless fusion is named, because it is to stop being the default.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._runner is not None:
            self._runner(*tensors, *self.arguments)
            return
        while True:
            try:
                self.compiled = self.kernel[self.grid](*tensors, *self.arguments, **self.options)
                break
            except triton.OutOfResources:
                # Each stage holds a copy of the tiles, and mixed dtypes or a scale widen those.
                if self.stages == 1:
                    raise
                self.stages -= 1
        if not INTERPRETED:
            self._runner = self.compiled[self.grid]
