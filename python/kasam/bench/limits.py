"""What the machine can do at best, with its present threads and instruction set."""

import torch

from kasam.bench.timing import median_seconds
from kasam_ops.backends import cpu

_SECONDS = 0.1


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written in a second, by a copy too large for any cache."""
    source = torch.ones(2**26, device=device)
    target = source.clone()
    seconds = median_seconds({"copy": lambda: target.copy_(source)}, device, _SECONDS)["copy"]
    return 2 * source.nbytes / seconds


def multiply_add_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second: on registers alone in the C++ kernels, else in a large matmul."""
    if cpu.unavailable(device) is None:
        count = cpu.spin(dtype == torch.float64)
        work = {"peak": lambda: cpu.spin(dtype == torch.float64)}
    else:
        square = torch.ones(2048, 2048, device=device, dtype=dtype)
        count, work = len(square) ** 3, {"peak": lambda: square @ square}
    return float(count / median_seconds(work, device, _SECONDS)["peak"])
