"""The "cpu" back end: the C++ kernels in csrc/cpu, on torch's own thread pool."""

import ctypes
import importlib
from types import ModuleType
from typing import Any

import torch

from kasam_ops.checks import DTYPES


def _load_extension() -> ModuleType:
    extension = importlib.import_module("kasam_ops._cpu")
    # The extension is not linked to torch, so that one build serves every torch release.
    torch_library = ctypes.CDLL(torch._C.__file__)
    addresses = [
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (torch_library.torch_parallel_for, torch_library.torch_get_num_threads)
    ]
    extension.initialize(DTYPES, *addresses)
    return extension


try:
    _extension: Any = _load_extension()
except ImportError as error:
    _extension = None
    _missing = (
        f"the C++ kernels are not built ({error}); install a C++17 compiler, GCC or Clang, "
        "and reinstall kasam"
    )
else:
    forward = _extension.forward
    backward = _extension.backward
    basis = _extension.basis
    touched_rows = _extension.touched_rows
    compact_rows = _extension.compact_rows
    lazy_adam = _extension.lazy_adam
    spin = _extension.spin


def unavailable(device: torch.device) -> str | None:
    if _extension is None:
        return _missing
    return None if device.type == "cpu" else "it takes CPU tensors"


def instruction_sets() -> tuple[str, ...]:
    """The builds of the kernels that this processor can run, fastest last."""
    return () if _extension is None else tuple(_extension.instruction_sets())


def instruction_set() -> str | None:
    """The build in use: the fastest, unless `set_instruction_set` chose another."""
    return None if _extension is None else str(_extension.instruction_set())


def set_instruction_set(name: str) -> None:
    """Switches every thread to another build of the kernels, for tests and benchmarks."""
    if name not in instruction_sets():
        raise ValueError(f"the instruction set must be one of {instruction_sets()}, got {name!r}")
    _extension.set_instruction_set(name)
