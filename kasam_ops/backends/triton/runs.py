"""The weight gradient for large K, with no atomics.

Each channel's pixels are sorted by cell. Those that touch a chunk of bases then form one run, and
a program sums its run as a small matrix product.
"""

import triton
import triton.language as tl

from kasam_ops.backends.triton.basis import dense_bases, load_range, locate
from kasam_ops.backends.triton.indexing import (
    find_chunk,
    find_level,
    load_pixel_upstream,
    load_values,
    span,
    table_offset,
    unravel,
)
from kasam_ops.backends.triton.product import product

_PROBES = tl.constexpr(128)


@triton.jit
def find_cells(
    bounds: tl.tensor,
    x: tl.tensor,
    cells: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    lo: tl.float64,
    hi: tl.float64,
    S: tl.tuple,
    L: tl.constexpr,
) -> None:
    """Fills cells [channels, levels, pixels]. One program for each block of pixels and channels."""
    program, lane_blocks = tl.program_id(0), (channels + L.block_edges - 1) // L.block_edges
    lane = span(L, program % lane_blocks, L.block_edges)[:, None]
    pixel = span(L, program // lane_blocks, L.block_rows)[None, :]
    valid = (lane < channels) & (pixel < S.all.pixels)
    value = load_values(L, S, x, None, unravel(L, pixel, S.size), first_channel + lane, valid)[0]
    ends = load_range(L, bounds, lo, hi, first_channel + lane)
    for level in range(L.levels):
        cell = locate(L, value, ends, find_level(L, level)[1])[0]
        tl.store(cells + (lane * L.levels + level) * S.all.pixels + pixel, cell, valid)


@triton.jit
def _count_below(
    L: tl.constexpr, cells: tl.tensor, count: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """How many sorted cells are below `limit`. Many probes at once keep the rounds few."""
    start, end = tl.full((), 0, L.index), tl.cast(count, L.index)
    while start < end:
        stride = (end - start + (_PROBES - 1)) // _PROBES
        probe = start + (tl.arange(0, _PROBES) + 1) * stride - 1
        below = (probe < end) & (tl.load(cells + probe, probe < end, 0) < limit)
        start += tl.sum(below.to(tl.int32)) * stride
        end = tl.minimum(start + stride - 1, end)
    return start


@triton.jit
def runs_weight(
    bounds: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    grad: tl.tensor,
    cells: tl.tensor,
    pixels: tl.tensor,
    grad_weight: tl.tensor,
    first_channel: tl.tensor,
    split_stride: tl.tensor,
    lo: tl.float64,
    hi: tl.float64,
    S: tl.tuple,
    L: tl.constexpr,
) -> None:
    """One program for each channel, tap, chunk and block of outputs; splits share its run."""
    program, split = tl.program_id(0), tl.program_id(1).to(L.index)
    output = span(L, program % L.output_blocks, L.block_outputs)[None, :]
    level, start = find_chunk(L, program // L.output_blocks % L.chunks)
    first_row, num_basis = find_level(L, level)
    tap = program // (L.output_blocks * L.chunks) % L.taps
    lane = (program // (L.output_blocks * L.chunks * L.taps)).to(L.index)
    channel = first_channel + lane
    group = channel // L.inputs
    segment = (lane * L.levels + level) * S.all.pixels

    first = _count_below(L, cells + segment, S.all.pixels, start - L.order)
    end = _count_below(L, cells + segment, S.all.pixels, start + L.block_bases)
    if L.extrapolation == "periodic" and start == 0:
        # The last cells wrap onto the first chunk, so its run starts before position zero.
        wrapping = _count_below(L, cells + segment, S.all.pixels, num_basis - L.order)
        first = tl.maximum(wrapping, end) - S.all.pixels

    ends = load_range(L, bounds, lo, hi, channel)
    k = tl.arange(0, L.block_bases)[:, None]
    total = tl.full((L.block_bases, L.block_outputs), 0, L.real)
    first += split * L.block_rows
    while first < end:
        position = first + tl.arange(0, L.block_rows)
        valid = position < end
        position = tl.where(position < 0, position + S.all.pixels, position)
        pixel = tl.load(pixels + segment + position, valid, 0).to(L.index)
        place = unravel(L, pixel[None, :], S.size)
        value, factor = load_values(L, S, x, scale, place, channel, valid[None, :])
        bases = dense_bases(L, value, factor, ends, num_basis, start, k)
        place = unravel(L, pixel[:, None], S.size)
        upstream = load_pixel_upstream(L, S, grad, place, valid[:, None], tap, group, output)
        total = product(L, bases, upstream, total)
        first += tl.num_programs(1) * L.block_rows

    edge = channel % L.inputs * L.taps + tap
    offset = table_offset(L, "weight", edge, first_row + start + k, group * L.outputs + output)
    exists = (start + k < num_basis) & (output < L.outputs)
    tl.store(grad_weight + split * split_stride + offset, total, exists)
