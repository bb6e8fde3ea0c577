"""What a kernel is told about a call.

A row is an output position of a sample, a pixel is an input position of a sample, and an edge is
an input of one group with one of its kernel taps. Without spatial axes, rows and pixels are both
samples and edges are inputs.
"""

import dataclasses
import math
from typing import NamedTuple

import triton
import triton.language as tl

from kasam_ops.local_basis import silu_polynomials

INTERPRETED = bool(triton.knobs.runtime.interpret)
FEW_OUTPUTS = 4
# As `float_can_locate` in csrc/basis.h. Its limit on the range's distance from zero is not needed
# here, because `locate` subtracts lo in two parts.
_MOST_FLOAT32_CELLS = 64


class Counts(NamedTuple):
    rows: int
    pixels: int


class Signals(NamedTuple):
    """What may change between a layer's calls without another compilation.

    Sizes and strides are filled up to three spatial axes with ones, which Triton folds away.
    Every field must be a tuple: beside a bare 1, Triton 3.6 loses the ones in the other fields.
    """

    all: Counts
    size: tuple[int, ...]
    output_size: tuple[int, ...]
    x: tuple[int, ...]
    scale: tuple[int, ...]
    y: tuple[int, ...]  # the upstream gradient's, in a backward pass
    grad_x: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Table:
    """The strides of a weight, base or bias, or of its gradient; 0 for the axes that it lacks."""

    edge: tuple[int, ...] = (0,)  # the input's and each tap's, or one that serves for them all
    basis: int = 0
    output: int = 0
    start: int = 0  # where it lies in a row of partial sums

    @property
    def tap_axes(self) -> int:
        return len(self.edge) - 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for. Kernels call it `L`, and their `Signals` `S`."""

    order: int
    derivative: int
    extrapolation: str
    densities: tuple[int, ...]
    groups: int
    inputs: int  # of one group
    outputs: int  # of one group
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    bounds: tuple[int, ...]  # strides
    weight: Table  # these three describe the gradients, for a kernel that writes those
    base: Table
    bias: Table
    index: tl.dtype
    real: tl.dtype  # of bases and sums
    operand: tl.dtype  # of matrix products
    tf32: bool
    block_rows: int = 1
    block_groups: int = 1
    block_edges: int = 1
    block_bases: int = 1
    block_outputs: int = 1
    stages: int = 1

    @property
    def axes(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def edges(self) -> int:
        return self.inputs * self.taps

    @property
    def channels(self) -> int:
        return self.groups * self.inputs

    @property
    def levels(self) -> int:
        return len(self.densities)

    @property
    def overhang(self) -> int:
        return 0 if self.extrapolation == "periodic" else self.order

    @property
    def locates_in_float32(self) -> bool:
        """Where the function jumps at the knots, or cells are many, float32 would show."""
        return (
            self.real == tl.float32
            and max(self.densities) - self.overhang <= _MOST_FLOAT32_CELLS
            and self.derivative < self.order
            and self.extrapolation != "periodic"
        )

    @property
    def keeps_24_bits(self) -> bool:
        """Whether matrix products must be as exact as float32's own."""
        return bool(self.operand == tl.float32) and not self.tf32

    @property
    def flat_outside(self) -> bool:
        flat_from = {"constant": 1, "linear": 2}.get(self.extrapolation, math.inf)
        return self.derivative >= flat_from

    @property
    def gain(self) -> float:
        """The factor that all bases share, apart from the cells' width."""
        degree = self.order - self.derivative
        return 0.0 if degree < 0 else 1 / math.factorial(degree)

    @property
    def silu_slopes(self) -> tuple[float, ...]:
        return tuple(silu_polynomials(self.derivative)[0])

    @property
    def silu_intercepts(self) -> tuple[float, ...]:
        return tuple(silu_polynomials(self.derivative)[1])

    @property
    def ring_bits(self) -> int:
        """log2 of the power of two that holds a value's order + 1 bases."""
        return self.order.bit_length()

    @property
    def depth(self) -> int:
        """How many bases of how many edges a tile holds."""
        return self.block_edges * self.block_bases

    @property
    def edge_blocks(self) -> int:
        return blocks(self.edges, self.block_edges)

    @property
    def output_blocks(self) -> int:
        return blocks(self.outputs, self.block_outputs)

    @property
    def has_few_outputs(self) -> bool:
        return self.outputs <= FEW_OUTPUTS

    @property
    def fills_blocks(self) -> bool:
        """Whether no block reaches past the last group, input or output."""
        return not (
            self.groups % self.block_groups
            or self.inputs % self.block_edges
            or self.outputs % self.block_outputs
        )

    @property
    def first_rows(self) -> tuple[int, ...]:
        return tuple(sum(self.densities[:level]) for level in range(self.levels))

    @property
    def first_chunks(self) -> tuple[int, ...]:
        """A chunk is `block_bases` bases of one level. The last entry is the number of chunks."""
        counts = [blocks(density, self.block_bases) for density in self.densities]
        return tuple(sum(counts[:level]) for level in range(self.levels + 1))

    @property
    def chunks(self) -> int:
        return self.first_chunks[-1]


def blocks(count: int, block: int) -> int:
    return -(-count // block)
