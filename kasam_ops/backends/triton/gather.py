"""The kernels that fetch only a value's order + 1 weight rows: for large K, or few outputs.

Tiles are [outputs, lanes, rows]. With many outputs a warp reads along a weight row. With one to
four it runs over the rows of one feature, whose few cache lines of weights it then shares.
"""

import triton
import triton.language as tl

from kasam_ops.backends.triton.basis import basis_index, load_range, local_bases, silu
from kasam_ops.backends.triton.indexing import (
    find_level,
    load_pixel_upstream,
    load_values,
    load_window,
    regroup,
    signal_offset,
    span,
    store_outputs,
    table_offset,
    unravel,
)


@triton.jit
def _add_splines(
    L: tl.constexpr,
    total: tl.tensor,
    weight: tl.tensor,
    cell: tl.tensor,
    values: tl.tuple,
    level: tl.tensor,
    edge: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """Adds each edge's spline for each output channel."""
    first_row, num_basis = find_level(L, level)
    first = weight + table_offset(L, "weight", edge, first_row + cell, channel)
    for j in tl.static_range(L.order + 1):
        basis, value = basis_index(L, cell, j, num_basis), values[j]
        if L.has_few_outputs and L.extrapolation != "periodic":
            # One address serves all the taps.
            present = exists & (basis.to(tl.uint32) < num_basis.to(tl.uint32))
            weights = tl.load(first + j * tl.full((), L.weight.basis, L.index), present, 0.0)
        else:
            # A mask would have to pass through shared memory to reach a row's other threads.
            if L.extrapolation == "fade":
                nearest = tl.minimum(tl.maximum(basis, 0), num_basis - 1)
                basis, value = nearest, tl.where(nearest == basis, value, 0.0)
            address = weight + table_offset(L, "weight", edge, first_row + basis, channel)
            weights = tl.load(address) if L.fills_blocks else tl.load(address, exists, 0.0)
        total += value * weights.to(L.real)
    return total


@triton.jit
def gather_forward(
    bounds: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    base: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    lo: tl.float64,
    hi: tl.float64,
    S: tl.tuple,
    L: tl.constexpr,
) -> None:
    """One program for each block of outputs, of rows and of groups.

    Lanes run over edges, and over groups too where a group has few edges, as in an activation.
    """
    GROUP_BLOCKS: tl.constexpr = (L.groups + L.block_groups - 1) // L.block_groups
    LANES: tl.constexpr = L.block_groups * L.block_edges
    program, row_blocks = tl.program_id(0), (S.all.rows - 1) // L.block_rows + 1
    # Outputs vary slowest, so that programs that run together share their weights in the cache.
    group_block = (program % GROUP_BLOCKS).to(L.index)
    row = span(L, program // GROUP_BLOCKS % row_blocks, L.block_rows)[None, None, :]
    output = span(L, program // GROUP_BLOCKS // row_blocks, L.block_outputs)[:, None, None]
    lane = tl.arange(0, LANES)[None, :, None]
    group = (
        group_block
        if L.block_groups == 1
        else (group_block * L.block_groups + lane // L.block_edges)
    )
    channel = group * L.outputs + output

    total = tl.full((L.block_outputs, LANES, L.block_rows), 0, L.real)
    for block in range(L.edge_blocks):
        edge = tl.cast(block, L.index) * L.block_edges + lane % L.block_edges
        exists = (edge < L.edges) & (group < L.groups) & (output < L.outputs)
        value, factor = load_window(L, S, x, scale, row, group, edge)
        if L.has_few_outputs:
            value = regroup(value)
        ends = load_range(L, bounds, lo, hi, group * L.inputs + edge // L.taps)
        for level in range(L.levels):
            cell, values = local_bases(L, value, factor, ends, find_level(L, level)[1])
            total = _add_splines(L, total, weight, cell, values, level, edge, channel, exists)
        if base is not None:
            weights = tl.load(base + table_offset(L, "base", edge, 0, channel), exists, 0.0)
            total += factor * silu(L, value) * weights.to(L.real)
    by_group = tl.reshape(total, (L.block_outputs, L.block_groups, L.block_edges, L.block_rows))
    groups = span(L, group_block, L.block_groups)[None, :, None]
    store_outputs(L, S, y, bias, tl.sum(by_group, 2), row, groups, output)


@triton.jit
def gather_input(
    bounds: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    base: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    lo: tl.float64,
    hi: tl.float64,
    S: tl.tuple,
    L: tl.constexpr,
) -> None:
    """grad_x. One program for each block of pixels and block of `block_edges` channels."""
    program = tl.program_id(0)
    if not L.has_few_outputs:
        # Programs that run together share weights here, and cache lines of x otherwise.
        pixel_blocks = (S.all.pixels - 1) // L.block_rows + 1
        pixel_block, block = program % pixel_blocks, program // pixel_blocks
    else:
        BLOCKS: tl.constexpr = (L.channels + L.block_edges - 1) // L.block_edges
        pixel_block, block = program // BLOCKS, program % BLOCKS
    pixel = span(L, pixel_block, L.block_rows)[None, None, :]
    channel = span(L, block, L.block_edges)[None, :, None]
    group = tl.full((), 0, L.index) if L.groups == 1 else channel // L.inputs
    first_edge = (channel - group * L.inputs) * L.taps
    place, valid = unravel(L, pixel, S.size), (pixel < S.all.pixels) & (channel < L.channels)
    value, factor = load_values(L, S, x, None, place, channel, valid)
    if L.has_few_outputs:
        value = regroup(value)
    ends = load_range(L, bounds, lo, hi, channel)

    total = tl.full((L.block_outputs, L.block_edges, L.block_rows), 0, L.real)
    for level in range(L.levels):
        cell, values = local_bases(L, value, factor, ends, find_level(L, level)[1])
        for step in range(L.taps * L.output_blocks):
            tap = step // L.output_blocks % L.taps
            output = span(L, step % L.output_blocks, L.block_outputs)[:, None, None]
            exists = (channel < L.channels) & (output < L.outputs)
            edge, target = first_edge + tap, group * L.outputs + output
            slopes = tl.zeros_like(total)
            if base is not None:
                offset = table_offset(L, "base", edge, 0, target)
                weights = tl.load(base + offset, exists & (level == 0), 0.0)
                slopes += silu(L, value) * weights.to(L.real)
            slopes = _add_splines(L, slopes, weight, cell, values, level, edge, target, exists)
            upstream = load_pixel_upstream(
                L, S, grad, place, pixel < S.all.pixels, tap, group, output
            )
            total += slopes * upstream.to(L.real)
    offsets = signal_offset(L, S.grad_x, place, channel)
    tl.store(grad_x + offsets, tl.sum(total, 0, keep_dims=True), valid)
