"""Peak memory as the operating system sees it, since torch's counters miss native scratch."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """How far `work` raises the process's resident memory, or a CUDA device's allocated memory.

    None where that cannot be measured: on other devices, and on systems other than Linux.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or not _reset_process_peak():
        return None
    before = _status_bytes("VmRSS")
    # Held, so that the count is exact: the kernel's own record of the peak lags behind.
    result = work()
    peak = max(_status_bytes("VmHWM"), _status_bytes("VmRSS"))
    del result
    return max(0, peak - before)


def capacity() -> int:
    """The bytes of host memory that this process may use."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def _reset_process_peak() -> bool:
    try:
        # Freed pages that malloc keeps would be reused without being counted.
        ctypes.CDLL(None).malloc_trim(0)
        _RESET.write_text("5")
    except (AttributeError, OSError):
        return False
    return True


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])
