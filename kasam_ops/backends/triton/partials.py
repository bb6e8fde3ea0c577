"""Adds the splits of the parameters' gradients, in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def add_partials(
    partials: tl.tensor,
    grad_weight: tl.tensor,
    grad_base: tl.tensor,
    grad_bias: tl.tensor,
    splits: tl.tensor,
    split_stride: tl.tensor,
    base_start: tl.tensor,
    bias_start: tl.tensor,
    end: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row of `partials` holds the three gradients end to end, each as it lies in memory."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK_SPLITS, BLOCK), 0, partials.dtype.element_ty)
    for first in range(0, splits, BLOCK_SPLITS):
        split = (first + tl.arange(0, BLOCK_SPLITS)).to(tl.int64)[:, None]
        exists = (split < splits) & (column[None, :] < end)
        sums += tl.load(partials + split * split_stride + column[None, :], exists, 0.0)
    total = tl.sum(sums, 0)
    if grad_weight is not None:
        tl.store(grad_weight + column, total, column < base_start)
    if grad_base is not None:
        exists_here = (column >= base_start) & (column < bias_start)
        tl.store(grad_base + (column - base_start), total, exists_here)
    if grad_bias is not None:
        tl.store(grad_bias + (column - bias_start), total, (column >= bias_start) & (column < end))
