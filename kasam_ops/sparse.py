"""The weight's gradient as a sparse COO tensor, at a cost that does not depend on K.

It is sparse over feature and basis, dense over outputs, and holds the rows that are not zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam_ops import local_basis
from kasam_ops.backends import cpu, selects_cpu
from kasam_ops.spec import Call, Spec, compute_dtype
from kasam_ops.torch_internals import is_synchronized_by_ddp

_NUMBERS_TO_SORT_A_TAP = 16
_NUMBERS_TO_INDEX_A_ROW = 4


def refuse_under_ddp(weight: Tensor) -> None:
    """DistributedDataParallel would fail in the backward pass, without saying why."""
    if torch.is_grad_enabled() and is_synchronized_by_ddp(weight):
        raise RuntimeError(
            "sparse=True does not work under DistributedDataParallel, which takes sparse "
            "gradients only from nn.Embedding and nn.EmbeddingBag: use sparse=False"
        )


def dense_is_cheaper(spec: Spec, x: Tensor, weight: Tensor) -> bool:
    """Whether the table is no larger than the result may be, or than sorting the taps takes."""
    _, num_basis, outputs = weight.shape
    taps = x.shape[0] * (spec.order + 1) * max(1, len(spec.densities))
    table = num_basis * (outputs + _NUMBERS_TO_INDEX_A_ROW)
    return num_basis <= taps or table <= taps * _NUMBERS_TO_SORT_A_TAP * spec.groups


def from_dense(call: Call, gradient: Tensor) -> Tensor:
    """The sparse form of a gradient [I, K, O], which may take over its memory."""
    rows, shape = gradient.flatten(0, 1), gradient.shape
    if selects_cpu(call.backend, gradient.device):
        pairs = rows.new_empty((rows.shape[0], 2), dtype=torch.int64)
        return _compact(rows.contiguous(), pairs, shape, shape[1])
    return _assemble(torch.arange(rows.shape[0], device=rows.device), rows, shape)


def empty_like(weight: Tensor) -> Tensor:
    """A gradient with no rows."""
    indices = weight.new_empty((2, 0), dtype=torch.int64)
    return _coalesced(indices, weight.new_empty((0, weight.shape[-1])), weight.shape)


def weight_gradient(
    call: Call, bounds: Tensor | None, x: Tensor, scale: Tensor | None, weight: Tensor, grad: Tensor
) -> Tensor:
    """`Backend.backward`'s `grad_weight`: sorts the taps by row, and sums each row's run."""
    if selects_cpu(call.backend, x.device):
        return _native_weight_gradient(call, bounds, x, scale, weight, grad)
    spec, dtype, device = call.spec, compute_dtype(x.dtype), x.device
    (inputs, num_basis, outputs), groups = weight.shape, spec.groups
    located = x.to(dtype), *local_basis.range_ends(spec, bounds, x)
    levels = spec.levels(num_basis)
    found = [local_basis.taps(spec, level, call.derivative, *located) for level in levels]
    bases, factors = (torch.cat(parts, dim=-1) for parts in zip(*found, strict=True))
    if scale is not None:
        factors = factors * scale.unsqueeze(-1)

    # Each group fills its own share of a row, so the group is the fastest part of the key.
    group = torch.arange(groups, device=device)
    first_rows = torch.arange(inputs, device=device).unsqueeze(-1) * num_basis
    keys = (bases.unflatten(1, (groups, inputs)) + first_rows) * groups + group.view(-1, 1, 1)
    keys, order = keys.flatten().sort(stable=True)
    rows = torch.unique_consecutive(keys // groups if groups > 1 else keys)
    sums = F.embedding_bag(
        order // (inputs * bases.shape[-1]),
        grad.to(dtype).reshape(-1, outputs // groups).contiguous(),
        torch.searchsorted(keys, (rows.unsqueeze(-1) * groups + group).flatten()),
        mode="sum",
        per_sample_weights=factors.flatten()[order],
    )
    return _assemble(rows, sums.view(-1, outputs).to(weight.dtype), weight.shape)


def _native_weight_gradient(
    call: Call, bounds: Tensor | None, x: Tensor, scale: Tensor | None, weight: Tensor, grad: Tensor
) -> Tensor:
    inputs, _, outputs = shape = weight.shape
    starts = x.new_empty(inputs + 1, dtype=torch.int64)
    operands = (call, bounds, x, scale, weight, None, grad.contiguous(), starts)
    count = cpu.touched_rows(*operands, None, None)
    if not count:
        return empty_like(weight)
    sums, pairs = weight.new_empty(count, outputs), starts.new_empty(count, 2)
    cpu.touched_rows(*operands, sums, pairs)
    return _compact(sums, pairs, shape)


def _compact(sums: Tensor, pairs: Tensor, shape: torch.Size, num_basis: int = 0) -> Tensor:
    """`_assemble` in place. With `num_basis`, `sums` has every row and `pairs` is just room."""
    count = cpu.compact_rows(sums, pairs, num_basis)
    if 2 * count < sums.shape[0]:  # a view would keep the rest alive
        sums, pairs = sums[:count].clone(), pairs[:count].clone()
    elif count < sums.shape[0]:
        sums, pairs = sums[:count], pairs[:count]
    return _coalesced(pairs.t(), sums, shape)


def _assemble(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """From increasing indices into the first two axes."""
    # A zero row would still be moved by an optimiser's momentum.
    kept = values.abs().amax(dim=1).nonzero().squeeze(1)
    rows = rows.index_select(0, kept)
    features = rows // shape[1]
    indices = torch.stack([features, rows.sub(features, alpha=shape[1])], dim=1).t()
    return _coalesced(indices, values.index_select(0, kept), shape)


def _coalesced(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Autograd forgets that a gradient is coalesced if its indices are contiguous."""
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=True
    )
