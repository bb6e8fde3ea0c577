"""The named lists of cases."""

import dataclasses

import torch

from kasam.bench.cases import Case


def _in_both_gpu_dtypes(*cases: Case) -> tuple[Case, ...]:
    dtypes = (torch.bfloat16, torch.float32)
    return tuple(dataclasses.replace(case, dtype=dtype) for dtype in dtypes for case in cases)


_CONVOLUTIONS = (
    Case(1024, 1, 16, 8, size=(28, 28), kernel=4, stride=2, target=4),
    Case(64, 32, 32, 8, size=(16, 16), target=1.5),
    Case(64, 16, 32, 32, size=(16, 16), target=5),
)

SUITES = {
    "quick": (
        Case(100, 2, 1, 32),
        Case(2048, 32, 1, 64),
        Case(256, 784, 64, 8),
        Case(256, 128, 128, 32),
    ),
    "cpu": (
        Case(100, 2, 1, 32, target=2.5),
        Case(100, 2, 1, 32, model="sam", extrapolation="constant"),
        Case(16384, 32, 1, 64, target=50),
        Case(4096, 16, 16, 13, target=3),
        Case(1024, 784, 64, 8, target=4),
        Case(1024, 16, 784, 8, target=3),
        Case(1024, 256, 256, 8, target=2.5),
        Case(1024, 256, 256, 32, target=10),
        Case(1024, 128, 128, 256, target=10),
    ),
    # Neighbours of the CPU shapes, in sizes that no vector or tile divides.
    "odd": (
        Case(101, 3, 1, 31, target=2.5),
        Case(16381, 31, 1, 67, target=50),
        Case(16411, 37, 3, 61, target=50),
        Case(4099, 17, 15, 13, target=3),
        Case(1021, 787, 67, 9, target=4),
        Case(1031, 17, 773, 7, target=3),
        Case(1019, 251, 257, 9, target=2.5),
        Case(1021, 263, 251, 31, target=10),
        Case(1033, 127, 131, 251, target=10),
    ),
    "conv": _CONVOLUTIONS,
    "bases": tuple(Case(1024, 128, 128, 2**power) for power in range(2, 10)),
    "gpu": (
        *_in_both_gpu_dtypes(
            Case(256, 784, 64, 8, target=2),
            Case(8192, 256, 256, 8, target=2),
            Case(8192, 1024, 1024, 8, target=1.2),
            Case(8192, 512, 512, 32, target=2),
            Case(8192, 256, 256, 512, target=5),
            Case(2**20, 64, 1, 64, target=20),
        ),
    ),
    "gpu-conv": _in_both_gpu_dtypes(*(dataclasses.replace(c, target=2) for c in _CONVOLUTIONS)),
}
