"""The hardware and software that a result was measured on."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path

import torch

import kasam
from kasam_ops.backends import cpu

_OPTIONAL_PACKAGES = ("triton", "inkan", "torchcurves")


def versions() -> dict[str, str]:
    """Those of Python, torch, this package and the installed optional packages."""
    found = {
        "kasam": kasam.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in _OPTIONAL_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def hardware(device: torch.device) -> dict[str, str | int | None]:
    """The processor and, for a CUDA `device`, the card."""
    found: dict[str, str | int | None] = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instruction_set": cpu.instruction_set(),
    }
    if device.type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    return found


def devices() -> list[torch.device]:
    """The CPU, then the current accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [torch.device("cpu")] + ([] if accelerator is None else [accelerator])


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
