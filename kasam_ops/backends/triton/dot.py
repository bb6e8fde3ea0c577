"""The tensor-core kernels, for small K: a dense tile of bases, made on chip, feeds `tl.dot`."""

import triton
import triton.language as tl

from kasam_ops.backends.triton.basis import dense_bases, load_range, silu
from kasam_ops.backends.triton.indexing import (
    find_chunk,
    find_level,
    load_pixel_upstream,
    load_upstream,
    load_values,
    load_window,
    regroup,
    signal_offset,
    span,
    store_outputs,
    table_offset,
    unravel,
)
from kasam_ops.backends.triton.product import product


@triton.jit
def _basis_tile(
    L: tl.constexpr,
    value: tl.tensor,
    factor: tl.tensor,
    ends: tl.tuple,
    chunk: tl.tensor,
) -> tl.tensor:
    """[1, rows, edges] values -> [rows, bases * edges]."""
    level, start = find_chunk(L, chunk)
    k = tl.arange(0, L.block_bases)[:, None, None]
    tile = dense_bases(L, value, factor, ends, find_level(L, level)[1], start, k).to(L.operand)
    return tl.reshape(tl.permute(tile, (1, 0, 2)), (L.block_rows, L.depth))


@triton.jit
def _weight_tile(
    L: tl.constexpr, edge_block: tl.tensor, chunk: tl.tensor, group: tl.tensor, output: tl.tensor
) -> tl.tuple:
    """The offsets and the mask of the weights that go with a `_basis_tile`."""
    level, start = find_chunk(L, chunk)
    first_row, num_basis = find_level(L, level)
    column = tl.arange(0, L.depth)[:, None]
    edge = tl.cast(edge_block, L.index) * L.block_edges + column % L.block_edges
    basis = start + column // L.block_edges
    offset = table_offset(L, "weight", edge, first_row + basis, group * L.outputs + output)
    return offset, (edge < L.edges) & (basis < num_basis) & (output < L.outputs)


@triton.jit
def dot_forward(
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
    """One program for each block of rows, group and block of outputs."""
    program = tl.program_id(0)
    output = span(L, program % L.output_blocks, L.block_outputs)[None, :]
    group = (program // L.output_blocks % L.groups).to(L.index)
    row = span(L, program // (L.output_blocks * L.groups), L.block_rows)

    total = tl.full((L.block_rows, L.block_outputs), 0, L.real)
    for step in range(L.edge_blocks * L.chunks):
        edge = span(L, step // L.chunks, L.block_edges)[None, None, :]
        value, factor = load_window(L, S, x, scale, row[None, :, None], group, edge)
        ends = load_range(L, bounds, lo, hi, group * L.inputs + edge // L.taps)
        bases = _basis_tile(L, regroup(value), factor, ends, step % L.chunks)
        offset, exists = _weight_tile(L, step // L.chunks, step % L.chunks, group, output)
        total = product(L, bases, tl.load(weight + offset, exists, 0.0), total)
    if base is not None:
        # A quarter of the depth, because x is staged beside the weights here.
        DEPTH: tl.constexpr = max(16, L.depth // 4)
        for block in range((L.edges + DEPTH - 1) // DEPTH):
            edges = span(L, block, DEPTH)
            inputs, factors = load_window(L, S, x, scale, row[:, None], group, edges[None, :])
            offsets = table_offset(L, "base", edges[:, None], 0, group * L.outputs + output)
            weights = tl.load(base + offsets, (edges[:, None] < L.edges) & (output < L.outputs), 0)
            total = product(L, factors * silu(L, inputs), weights, total, True)
    store_outputs(L, S, y, bias, total, row[:, None], group, output)


@triton.jit
def dot_input(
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
    """grad_x. One program for each block of pixels, group and block of `block_edges` inputs.

    The product grad @ weight.T is the gradient of a tile of bases, which never leaves the chip.
    """
    INPUT_BLOCKS: tl.constexpr = (L.inputs + L.block_edges - 1) // L.block_edges
    program = tl.program_id(0)
    block = (program % INPUT_BLOCKS).to(L.index)
    group = (program // INPUT_BLOCKS % L.groups).to(L.index)
    pixel = span(L, program // (INPUT_BLOCKS * L.groups), L.block_rows)[:, None]
    place = unravel(L, pixel, S.size)
    inputs = span(L, block, L.block_edges)[None, :]
    channel, valid = group * L.inputs + inputs, (pixel < S.all.pixels) & (inputs < L.inputs)
    # Inputs vary fastest, which leaves all of a value's bases in one thread's registers.
    column = tl.arange(0, L.depth)[None, :]
    column_input = block * L.block_edges + column % L.block_edges

    total = tl.full((L.block_rows, L.block_edges), 0, L.real)
    for chunk in range(L.chunks):
        level, start = find_chunk(L, chunk)
        first_row, num_basis = find_level(L, level)
        basis = start + column // L.block_edges
        exists = (column_input < L.inputs) & (basis < num_basis)
        dots = tl.full((L.block_rows, L.depth), 0, L.real)
        base_dots = tl.zeros_like(total)
        for step in range(L.taps * L.output_blocks):
            tap = step // L.output_blocks % L.taps
            output = span(L, step % L.output_blocks, L.block_outputs)
            upstream = load_pixel_upstream(
                L, S, grad, place, pixel < S.all.pixels, tap, group, output[None, :]
            )
            target, wanted = group * L.outputs + output[:, None], output[:, None] < L.outputs
            edge = column_input * L.taps + tap
            offset = table_offset(L, "weight", edge, first_row + basis, target)
            dots = product(L, upstream, tl.load(weight + offset, exists & wanted, 0.0), dots)
            if base is not None:
                offsets = table_offset(L, "base", inputs * L.taps + tap, 0, target)
                weights = tl.load(base + offsets, (inputs < L.inputs) & wanted & (chunk == 0), 0.0)
                base_dots = product(L, upstream, weights, base_dots)

        dots = tl.reshape(dots, (L.block_rows, L.block_bases, L.block_edges))
        value, factor = load_values(L, S, x, None, place, channel, valid)
        value = regroup(value)
        ends = load_range(L, bounds, lo, hi, channel[None, :, :])
        k = tl.arange(0, L.block_bases)[:, None, None]
        slopes = dense_bases(L, value[None, :, :], factor[None, :, :], ends, num_basis, start, k)
        total += tl.sum(tl.permute(dots, (1, 0, 2)) * slopes, 0)
        if base is not None:
            total += base_dots * silu(L, value)
    tl.store(grad_x + signal_offset(L, S.grad_x, place, channel), total, valid)


@triton.jit
def dot_weight(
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
    """The parameters' gradients, summed over the `steps` blocks of rows of split `program_id(1)`.

    One program for each group, tile and block of outputs. The base's tiles take longer, so they
    come first. The bias is one more edge of the base, whose activation is 1.
    """
    BASE_EDGES: tl.constexpr = 0 if grad_base is None else L.edges
    PLAIN_EDGES: tl.constexpr = BASE_EDGES + (0 if grad_bias is None else 1)
    BASE_TILES: tl.constexpr = (PLAIN_EDGES + L.depth - 1) // L.depth
    program, split = tl.program_id(0), tl.program_id(1).to(L.index)
    output = span(L, program % L.output_blocks, L.block_outputs)[None, :]
    group = (program // L.output_blocks % L.groups).to(L.index)
    tile = program // (L.output_blocks * L.groups) - BASE_TILES

    if tile >= 0:
        if grad_weight is not None:
            edge = span(L, tile // L.chunks, L.block_edges)[None, None, :]
            ends = load_range(L, bounds, lo, hi, group * L.inputs + edge // L.taps)
            total = tl.full((L.depth, L.block_outputs), 0, L.real)
            for step in range(steps):
                row = span(L, split * steps + step, L.block_rows)
                value, factor = load_window(L, S, x, scale, row[None, :, None], group, edge)
                bases = _basis_tile(L, value, factor, ends, tile % L.chunks)
                upstream = load_upstream(L, S, grad, row[:, None], group, output)
                total = product(L, tl.trans(bases), upstream, total)
            offset, exists = _weight_tile(L, tile // L.chunks, tile % L.chunks, group, output)
            tl.store(grad_weight + split * split_stride + offset, total, exists)
    elif PLAIN_EDGES > 0:
        edges = span(L, tile + BASE_TILES, L.depth)[:, None]
        # Fewer rows at a time, because x is staged beside the upstream gradient here.
        ROWS: tl.constexpr = max(16, L.block_rows // 2)
        sums = tl.full((L.depth, L.block_outputs), 0, L.real)
        for part in range(steps * (L.block_rows // ROWS)):
            rows = span(L, split * steps * (L.block_rows // ROWS) + part, ROWS)
            activation = tl.full((L.depth, ROWS), 1, L.real)
            if grad_base is not None:
                inputs, factors = load_window(L, S, x, scale, rows[None, :], group, edges)
                activation = tl.where(edges == BASE_EDGES, 1.0, factors * silu(L, inputs))
            upstreams = load_upstream(L, S, grad, rows[:, None], group, output)
            sums = product(L, activation, upstreams, sums, True)
        channel, wanted = group * L.outputs + output, output < L.outputs
        if grad_base is not None:
            offsets = split * split_stride + table_offset(L, "base", edges, 0, channel)
            tl.store(grad_base + offsets, sums, (edges < BASE_EDGES) & wanted)
        if grad_bias is not None:
            bias_sums = tl.sum(tl.where(edges == BASE_EDGES, sums, 0.0), 0, keep_dims=True)
            has_bias = tile + BASE_TILES == BASE_EDGES // L.depth
            address = grad_bias + split * split_stride + channel * L.bias.output + L.bias.start
            tl.store(address, bias_sums, wanted & has_bias)
