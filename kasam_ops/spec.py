"""What a spline contraction computes, apart from its tensors.

Every op is one grouped convolution with zero to three spatial axes:

    x       [N, C, *size]             C = groups * I
    scale   like x, optional          multiplies each input value's terms
    weight  [I, *kernel, K, O]        group g owns outputs g * O / groups onwards
    base    [O, I, *kernel], optional weights of one more basis function, SiLU
    bias    [O], optional
    bounds  [2, C], optional          each feature's lo and hi, in place of the spec's
    y       [N, O, *output size]
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

EXTRAPOLATIONS = ("fade", "constant", "linear", "periodic")
MAX_ORDER = 5
# Past this, neighbouring float32 inputs no longer fall in neighbouring cells.
MAX_BASIS = 2**24
MAX_DENSITIES = 32
# Kernels hold the polynomial for SiLU's derivative in a fixed-size table.
MAX_SILU_DERIVATIVE = 16


class Level(NamedTuple):
    """One grid density: a run of rows along the weight's K axis."""

    first_row: int
    num_basis: int
    cells: int


class Spec(NamedTuple):
    """The fixed part of a contraction. Native code reads the fields by position."""

    order: int = 3
    extrapolation: str = "fade"
    densities: tuple[int, ...] = ()  # bases per level; empty means one level of K
    lo: float = -1.0
    hi: float = 1.0
    groups: int = 1
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    pad_before: tuple[int, ...] = ()
    pad_after: tuple[int, ...] = ()
    sparse: bool = False

    @property
    def overhang(self) -> int:
        """How many more bases than cells a level has."""
        return 0 if self.extrapolation == "periodic" else self.order

    def levels(self, num_basis: int) -> list[Level]:
        """The grids that share a weight's K axis of length `num_basis`."""
        levels, first_row = [], 0
        for density in self.densities or (num_basis,):
            levels.append(Level(first_row, density, density - self.overhang))
            first_row += density
        return levels

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
        """The spatial size of y."""
        return [
            (size[axis] + self.pad_before[axis] + self.pad_after[axis] - span) // step + 1
            for axis, step in enumerate(self.stride)
            for span in [self.dilation[axis] * (kernel[axis] - 1) + 1]
        ]


class Call(NamedTuple):
    """One use of a spec. Native code reads the fields by position."""

    spec: Spec
    derivative: int
    backend: str  # fixed at the forward pass, because backward may run outside `use_backend`
    dtype: torch.dtype  # of y; differs from x's and the weight's only under autocast

    def differentiated(self, times: int = 1) -> "Call":
        return Call(self.spec, self.derivative + times, self.backend, self.dtype)

    def regrouped(self, groups: int) -> "Call":
        return self._replace(spec=self.spec._replace(groups=groups))


class Wanted(NamedTuple):
    """Which gradients a backward call computes."""

    x: bool
    weight: bool
    base: bool
    bias: bool


ONLY_X = Wanted(True, False, False, False)
Gradients = tuple[
    torch.Tensor | None, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None
]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of bases and sums for tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
