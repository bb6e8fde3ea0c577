"""Device functions that find rows, pixels and edges in memory. Their arguments broadcast."""

import triton
import triton.language as tl


@triton.jit
def span(L: tl.constexpr, block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of one block, wide enough to be multiplied by any stride."""
    return tl.cast(block, L.index) * SIZE + tl.arange(0, SIZE).to(L.index)


@triton.jit
def unravel(L: tl.constexpr, index: tl.tensor, size: tl.tuple) -> tl.tuple:
    """A row's or pixel's place: its sample, and then its position along each axis."""
    place = [index]
    for axis in tl.static_range(L.axes - 1, -1, -1):
        place = [place[0] // size[axis], place[0] % size[axis]] + place[1:]
    return place


@triton.jit
def unravel_edge(L: tl.constexpr, edge: tl.tensor) -> tl.tuple:
    """An edge's input, and then its tap along each axis."""
    place = [edge]
    for axis in tl.static_range(L.axes - 1, -1, -1):
        place = [place[0] // L.kernel[axis], place[0] % L.kernel[axis]] + place[1:]
    return place


@triton.jit
def signal_offset(
    L: tl.constexpr, strides: tl.tuple, place: tl.tuple, channel: tl.tensor
) -> tl.tensor:
    offset = place[0] * strides[0]
    for axis in tl.static_range(tl.constexpr(L.axes)):
        offset = offset + place[axis + 1] * strides[axis + 2]
    return offset + channel * strides[1]


@triton.jit
def table_offset(
    L: tl.constexpr, NAME: tl.constexpr, edge: tl.tensor, basis: tl.tensor, output: tl.tensor
) -> tl.tensor:
    TABLE: tl.constexpr = getattr(L, NAME)
    if TABLE.tap_axes == 0:
        offset = edge * TABLE.edge[0]
    else:
        place = unravel_edge(L, edge)
        offset = place[0] * TABLE.edge[0]
        for axis in tl.static_range(1, L.axes + 1):
            offset = offset + place[axis] * TABLE.edge[axis]
    if TABLE.basis != 0:
        offset = offset + tl.cast(basis, L.index) * TABLE.basis
    return offset + output * TABLE.output + TABLE.start


@triton.jit
def load_values(
    L: tl.constexpr,
    S: tl.tuple,
    x: tl.tensor,
    scale: tl.tensor,
    place: tl.tuple,
    channel: tl.tensor,
    valid: tl.tensor,
) -> tl.tuple:
    """x, and the factor of its terms: the scale, or 1, and 0 where not `valid`."""
    value = tl.load(x + signal_offset(L, S.x, place, channel), valid, 0.0).to(L.real)
    if scale is None:
        factor = tl.where(valid, 1.0, 0.0).to(L.real)
    else:
        factor = tl.load(scale + signal_offset(L, S.scale, place, channel), valid, 0.0).to(L.real)
    return value, factor


@triton.jit
def load_window(
    L: tl.constexpr,
    S: tl.tuple,
    x: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    edge: tl.tensor,
) -> tl.tuple:
    """`load_values` for the pixel that an edge reads for a row. Padding has the factor 0."""
    output_place, tap = unravel(L, row, S.output_size), unravel_edge(L, edge)
    valid = (row < S.all.rows) & ((edge < L.edges) & (group < L.groups))
    place = [output_place[0]]
    for axis in tl.static_range(tl.constexpr(L.axes)):
        along = output_place[axis + 1] * L.stride[axis] - L.padding[axis]
        along = along + tap[axis + 1] * L.dilation[axis]
        valid = valid & (along >= 0) & (along < S.size[axis])
        place = place + [along]
    return load_values(L, S, x, scale, place, group * L.inputs + tap[0], valid)


@triton.jit
def load_upstream(
    L: tl.constexpr,
    S: tl.tuple,
    grad: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
) -> tl.tensor:
    """The upstream gradient of a row; 0 past the ends."""
    offset = signal_offset(L, S.y, unravel(L, row, S.output_size), group * L.outputs + output)
    return tl.load(
        grad + offset, (row < S.all.rows) & (output < L.outputs) & (group < L.groups), 0.0
    )


@triton.jit
def load_pixel_upstream(
    L: tl.constexpr,
    S: tl.tuple,
    grad: tl.tensor,
    place: tl.tuple,
    valid: tl.tensor,
    tap: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
) -> tl.tensor:
    """The upstream gradient of the row that reads a pixel through `tap`; 0 if there is none."""
    taps = unravel_edge(L, tl.cast(tap, L.index))
    output_place = [place[0]]
    for axis in tl.static_range(tl.constexpr(L.axes)):
        reach = place[axis + 1] + L.padding[axis] - taps[axis + 1] * L.dilation[axis]
        along = reach // L.stride[axis]
        valid = valid & (reach >= 0) & (reach % L.stride[axis] == 0) & (along < S.output_size[axis])
        output_place = output_place + [along]
    offset = signal_offset(L, S.y, output_place, group * L.outputs + output)
    return tl.load(grad + offset, valid & (output < L.outputs) & (group < L.groups), 0.0)


@triton.jit
def store_outputs(
    L: tl.constexpr,
    S: tl.tuple,
    y: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
) -> None:
    exists = (output < L.outputs) & (group < L.groups)
    channel = group * L.outputs + output
    if bias is not None:
        total += tl.load(bias + channel * L.bias.output, exists, 0.0).to(L.real)
    offset = signal_offset(L, S.y, unravel(L, row, S.output_size), channel)
    tl.store(y + offset, total, (row < S.all.rows) & exists)


@triton.jit
def find_level(L: tl.constexpr, level: tl.tensor) -> tl.tuple:
    """A level's first row along K, and its number of bases."""
    first_row, num_basis = tl.full((), 0, tl.int32), tl.full((), L.densities[0], tl.int32)
    for each in tl.static_range(1, tl.constexpr(L.levels)):
        first_row = tl.where(level == each, L.first_rows[each], first_row)
        num_basis = tl.where(level == each, L.densities[each], num_basis)
    return first_row, num_basis


@triton.jit
def find_chunk(L: tl.constexpr, chunk: tl.tensor) -> tl.tuple:
    """A chunk's level, and its first basis within that level."""
    level, within = tl.full((), 0, tl.int32), tl.cast(chunk, tl.int32)
    for each in tl.static_range(1, tl.constexpr(L.levels)):
        level = tl.where(chunk >= L.first_chunks[each], each, level)
        within = tl.where(chunk >= L.first_chunks[each], chunk - L.first_chunks[each], within)
    return level, within * L.block_bases


@triton.jit
def regroup(tile: tl.tensor) -> tl.tensor:
    """The same tile, passed through shared memory.

    That frees the compiler from the arrangement of threads that loaded x. It would otherwise keep
    it, and exchange everything that is computed from x instead.
    """
    flat = tl.reshape(tile, (tile.numel,))
    return tl.reshape(tl.gather(flat, tl.arange(0, tile.numel), 0), tile.shape)
