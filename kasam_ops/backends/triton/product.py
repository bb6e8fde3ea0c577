"""Matrix products on the tensor cores, at the precision that a layout asks for."""

import triton
import triton.language as tl

from kasam_ops.backends.triton.layout import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def product(
    L: tl.constexpr, a: tl.tensor, b: tl.tensor, total: tl.tensor, KEEP_INF: tl.constexpr = False
) -> tl.tensor:
    """total + a @ b. Without KEEP_INF, a float32 result may be NaN where it should be infinite."""
    if L.keeps_24_bits:
        # Triton's own "bf16x6" does the same with conversions that take longer than the products.
        a_high, a_middle, a_low = _three_parts(a.to(tl.float32))
        b_high, b_middle, b_low = _three_parts(b.to(tl.float32))
        # Tensor cores truncate as they add, so they start from zero and take small terms first.
        terms = _dot(L, a_middle, b_middle, tl.zeros_like(total))
        terms = _dot(L, a_high, b_low, _dot(L, a_low, b_high, terms))
        terms = _dot(L, a_high, b_middle, _dot(L, a_middle, b_high, terms))
        if KEEP_INF:
            terms = tl.where(terms == terms, terms, 0.0)
        result = total + _dot(L, a_high, b_high, terms)
    else:
        result = _dot(L, _rounded(L, a), _rounded(L, b), total)
    return result


@triton.jit
def _three_parts(tile: tl.tensor) -> tl.tuple:
    """Three bfloat16 tiles whose sum is exactly the float32 one."""
    high = _first_bits(tile)
    middle = _first_bits(tile - high)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (tile - high - middle).to(tl.bfloat16)


@triton.jit
def _first_bits(tile: tl.tensor) -> tl.tensor:
    return (tile.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(L: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    return tile if tile.dtype == L.operand else tile.to(L.real).to(L.operand)


@triton.jit
def _dot(L: tl.constexpr, a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # its bfloat16 product is wrong
        a, b = a.to(L.real), b.to(L.real)
    return tl.dot(a, b, total, input_precision="tf32" if L.tf32 else "ieee", out_dtype=L.real)
