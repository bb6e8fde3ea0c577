"""The arithmetic of csrc/basis.h as device functions. Their arguments broadcast."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kasam_ops.backends.triton.layout import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
# exp(-x) underflows float64 here, so SiLU is exactly 0 or x beyond it.
_SILU_SATURATES = tl.constexpr(750.0)


@triton.jit
def load_range(
    L: tl.constexpr, bounds: tl.tensor, lo: tl.tensor, hi: tl.tensor, channel: tl.tensor
) -> tl.tuple:
    """A channel's lo and hi, in float64."""
    if bounds is None:
        ends = tl.full((), lo, tl.float64), tl.full((), hi, tl.float64)
    else:
        first = bounds + tl.minimum(channel, L.channels - 1) * L.bounds[1]
        ends = tl.load(first).to(tl.float64), tl.load(first + L.bounds[0]).to(tl.float64)
    return ends


@triton.jit
def _exact_remainder(distance: tl.tensor, width: tl.tensor) -> tl.tensor:
    distance, width = tl.broadcast(distance, width)
    # On a card `%` rounds the quotient, and the interpreter has no libdevice.
    remainder = distance % width if _INTERPRETED else libdevice.fmod(distance, width)
    return tl.where(remainder < 0, remainder + width, remainder)


@triton.jit
def locate(L: tl.constexpr, x: tl.tensor, ends: tl.tuple, num_basis: tl.tensor) -> tl.tuple:
    """`Position` of csrc/basis.h with an integer cell, and then the cells per unit of x."""
    lo, hi = ends
    least, most = lo.to(L.real), hi.to(L.real)
    if L.locates_in_float32:
        cells, width = (num_basis - L.overhang).to(tl.float32), (hi - lo).to(tl.float32)
        # A Newton step repairs the card's approximate division.
        inverse = 1 / width
        rough = cells * inverse
        cells_per_unit = tl.fma(tl.fma(-rough, width, cells), inverse, rough)
        # With lo in two parts, a range far from zero loses nothing.
        distance = (x - least) - (lo - least.to(tl.float64)).to(tl.float32)
    else:
        cells = (num_basis - L.overhang).to(tl.float64)
        cells_per_unit = cells / (hi - lo)
        distance = x.to(tl.float64) - lo
        if L.extrapolation == "periodic":
            distance = _exact_remainder(distance, hi - lo)

    defined = distance == distance
    position = tl.where(defined, distance * cells_per_unit, 0.0)
    below, above = x < least, x > most
    if L.extrapolation != "fade":
        nearest = tl.minimum(tl.maximum(position, 0.0), cells)
        last = cells - 1
    elif L.locates_in_float32:
        # The function is continuous, so it does not matter on which side of an end x falls.
        last = cells + L.order
        nearest = tl.minimum(tl.maximum(position, -1.0 - L.order), last)
    else:
        first = tl.where(above, cells, tl.where(below, -1.0 - L.order, 0.0))
        nearest = tl.minimum(tl.maximum(position, first), tl.where(above, cells + L.order, cells))
        last = tl.where(above, cells + L.order, tl.where(below, -1.0, cells - 1))
    cell = tl.floor(tl.minimum(nearest, last))

    inside = tl.where(below | above, 0.0, 1.0) if L.flat_outside else 1.0
    return (
        cell.to(tl.int32),
        (nearest - cell).to(L.real),
        (position - nearest).to(L.real),
        tl.where(defined, inside, float("nan")).to(L.real),
        cells_per_unit.to(L.real),
    )


@triton.jit
def local_bases(
    L: tl.constexpr, x: tl.tensor, factor: tl.tensor, ends: tl.tuple, num_basis: tl.tensor
) -> tl.tuple:
    """The cell, and `factor` times the order + 1 bases from it on, or their derivatives."""
    cell, offset, overshoot, inside, cells_per_unit = locate(L, x, ends, num_basis)
    gain = tl.full((), L.gain, L.real)
    if L.derivative <= L.order:
        for _ in tl.static_range(tl.constexpr(L.derivative)):
            gain = gain * cells_per_unit
    values = [gain * factor * inside]
    for step in tl.static_range(1, L.order + 1):
        if step == L.order and L.extrapolation == "linear":
            # Moving the last step's argument extends the polynomial along its tangent.
            offset = offset + L.order * overshoot
        values = _next_degree(values, offset, step, step > L.order - L.derivative)
    return cell, values


@triton.jit
def _next_degree(
    lower: tl.tuple, t: tl.tensor, STEP: tl.constexpr, DIFFERENCE: tl.constexpr
) -> tl.tuple:
    values = [-lower[0] if DIFFERENCE else (1 - t) * lower[0]]
    for j in tl.static_range(1, STEP):
        if DIFFERENCE:
            value = lower[j - 1] - lower[j]
        else:
            value = (t + (STEP - j)) * lower[j - 1] + ((j + 1) - t) * lower[j]
        values = values + [value]
    return values + [lower[STEP - 1] if DIFFERENCE else t * lower[STEP - 1]]


@triton.jit
def basis_index(
    L: tl.constexpr, cell: tl.tensor, J: tl.constexpr, num_basis: tl.tensor
) -> tl.tensor:
    """Which basis is a cell's J-th. A fading grid may lack it."""
    return (cell + J) % num_basis if L.extrapolation == "periodic" else cell + J


@triton.jit
def spread(
    L: tl.constexpr,
    cell: tl.tensor,
    values: tl.tuple,
    num_basis: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
) -> tl.tuple:
    """Whether basis `start + k` is among `values`, and if so its value.

    `k` should run along the first axis. A thread then holds every k of its x, and knows each at
    compile time.
    """
    if L.extrapolation == "periodic":
        # A short period folds several of the values onto one basis.
        hit = k >= 0
        value = tl.where(cell - start == k, values[0], 0.0)
        for j in tl.static_range(1, L.order + 1):
            value += tl.where(basis_index(L, cell, j, num_basis) - start == k, values[j], 0.0)
    else:
        # Rotated so that basis k is at k modulo RING, each k takes one comparison, not order + 1.
        RING: tl.constexpr = 1 << L.ring_bits
        first = cell - start
        for _ in tl.static_range(L.order + 1, RING):
            values = values + [tl.zeros_like(values[0])]
        for bit in tl.static_range(tl.constexpr(L.ring_bits)):
            values = _rotate(values, (first & (1 << bit)) != 0, 1 << bit, RING)
        value, lap = values[0], (first + (RING - 1)) >> L.ring_bits
        for slot in tl.static_range(1, RING):
            value = tl.where(k % RING == slot, values[slot], value)
            lap = tl.where(k % RING == slot, (first + (RING - 1 - slot)) >> L.ring_bits, lap)
        hit = lap == k // RING
    return hit, value


@triton.jit
def _rotate(values: tl.tuple, where: tl.tensor, BY: tl.constexpr, RING: tl.constexpr) -> tl.tuple:
    rotated = [tl.where(where, values[RING - BY], values[0])]
    for slot in tl.static_range(1, RING):
        rotated = rotated + [tl.where(where, values[(slot + RING - BY) % RING], values[slot])]
    return rotated


@triton.jit
def dense_bases(
    L: tl.constexpr,
    x: tl.tensor,
    factor: tl.tensor,
    ends: tl.tuple,
    num_basis: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """`factor` times basis `start + k`, zeros included."""
    cell, values = local_bases(L, x, factor, ends, num_basis)
    hit, value = spread(L, cell, values, num_basis, start, k)
    return tl.where(hit, value, 0.0)


@triton.jit
def silu(L: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """A derivative of SiLU. silu(x) = x + silu(-x), and the negative side has no cancellation."""
    mirrored = tl.maximum(-tl.abs(x), -_SILU_SATURATES)
    growth = tl.exp(mirrored)
    sigmoid = growth / (1 + growth)
    if L.derivative == 0:
        result = mirrored * sigmoid + tl.where(x < 0, 0.0, x)
    else:
        value = tl.zeros_like(x)
        for n in tl.static_range(tl.constexpr(L.derivative), -1, -1):
            value = (value + (mirrored * L.silu_slopes[n] + L.silu_intercepts[n])) * sigmoid
        reflected = (1 if L.derivative == 1 else 0) + (1 - L.derivative % 2 * 2) * value
        result = tl.where(x == x, tl.where(x > 0, reflected, value), x)
    return result
