"""The parameters' gradients for one to four outputs: each thread keeps a histogram in registers."""

import triton
import triton.language as tl

from kasam_ops.backends.triton.basis import load_range, local_bases, silu, spread
from kasam_ops.backends.triton.indexing import (
    find_chunk,
    find_level,
    load_upstream,
    load_window,
    span,
    table_offset,
)


@triton.jit
def histogram_weight(
    bounds: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    grad: tl.tensor,
    grad_weight: tl.tensor,
    grad_base: tl.tensor,
    grad_bias: tl.tensor,
    steps: tl.tensor,
    split_stride: tl.tensor,
    lo: tl.float64,
    hi: tl.float64,
    S: tl.tuple,
    L: tl.constexpr,
) -> None:
    """Sums over the `steps` blocks of rows of split `program_id(1)`.

    One program for each block of lanes, which run over all groups' edges, and each chunk. Tiles
    are [outputs, bases, rows, lanes], with a thread for each row and lane.
    """
    CHUNKS: tl.constexpr = 1 if grad_weight is None else L.chunks
    program, split = tl.program_id(0), tl.program_id(1).to(L.index)
    level, start = find_chunk(L, program % CHUNKS)
    first_row, num_basis = find_level(L, level)
    lane = span(L, program // CHUNKS, L.block_edges)[None, None, None, :]
    group = tl.full((), 0, L.index) if L.groups == 1 else lane // L.edges
    edge = lane - group * L.edges
    output = span(L, 0, L.block_outputs)[:, None, None, None]
    k = tl.arange(0, L.block_bases)[None, :, None, None]
    ends = load_range(L, bounds, lo, hi, lane // L.taps)

    counts = tl.full((L.block_outputs, L.block_bases, L.block_rows, L.block_edges), 0, L.real)
    base_sums = tl.full((L.block_outputs, 1, L.block_rows, L.block_edges), 0, L.real)
    bias_sums = tl.zeros_like(base_sums)
    for step in tl.range(steps, num_stages=L.stages):
        row = span(L, split * steps + step, L.block_rows)[None, None, :, None]
        value, factor = load_window(L, S, x, scale, row, group, edge)
        upstream = load_upstream(L, S, grad, row, group, output).to(L.real)
        cell, values = local_bases(L, value, factor, ends, num_basis)
        hit, bases = spread(L, cell, values, num_basis, start, k)
        counts = tl.where(hit, counts + bases * upstream, counts)
        base_sums += factor * silu(L, value) * upstream
        bias_sums += upstream

    channel, shift = group * L.outputs + output, split * split_stride
    exists = (lane < L.groups * L.edges) & (output < L.outputs)
    if grad_weight is not None:
        offset = shift + table_offset(L, "weight", edge, first_row + start + k, channel)
        total = tl.sum(counts, 2, keep_dims=True)
        tl.store(grad_weight + offset, total, exists & (start + k < num_basis))
    exists = exists & (program % CHUNKS == 0)
    if grad_base is not None:
        offset = shift + table_offset(L, "base", edge, 0, channel)
        tl.store(grad_base + offset, tl.sum(base_sums, 2, keep_dims=True), exists)
    if grad_bias is not None:
        offset = shift + table_offset(L, "bias", edge, 0, channel)
        tl.store(grad_bias + offset, tl.sum(bias_sums, 2, keep_dims=True), exists & (edge == 0))
