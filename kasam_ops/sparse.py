"""The weight's gradient as a sparse COO tensor, at a cost that does not depend on K.

It is sparse over feature and basis, dense over outputs, and holds the rows that are not zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam_ops import basis
from kasam_ops.spec import Call, Spec, compute_dtype
from kasam_ops.torch_internals import is_synchronized_by_ddp

_NUMBERS_TO_SORT_A_TAP = 16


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
    return num_basis * outputs <= taps * max(outputs, _NUMBERS_TO_SORT_A_TAP * spec.groups)


def from_dense(gradient: Tensor) -> Tensor:
    """The sparse form of a gradient [I, K, O]."""
    rows = gradient.flatten(0, 1)
    return _assemble(torch.arange(rows.shape[0], device=rows.device), rows, gradient)


def empty_like(weight: Tensor) -> Tensor:
    """A gradient with no rows."""
    return torch.sparse_coo_tensor(
        weight.new_empty((2, 0), dtype=torch.int64),
        weight.new_empty((0, weight.shape[-1])),
        weight.shape,
        check_invariants=False,
        is_coalesced=True,
    )


def weight_gradient(
    call: Call, bounds: Tensor | None, x: Tensor, scale: Tensor | None, weight: Tensor, grad: Tensor
) -> Tensor:
    """`Backend.backward`'s `grad_weight`: sorts the taps by row, and sums each row's run."""
    spec, dtype, device = call.spec, compute_dtype(x.dtype), x.device
    (inputs, num_basis, outputs), groups = weight.shape, spec.groups
    values, steps = x.to(dtype), torch.arange(spec.order + 1, device=device)
    one_level, found = call._replace(spec=spec._replace(densities=(), groups=1)), []
    for level in spec.levels(num_basis):
        first, factors = basis.routed(one_level, bounds, values, level.num_basis)
        # Only a periodic spline's window passes the end.
        found.append(((first.unsqueeze(-1) + steps) % level.num_basis + level.first_row, factors))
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
    return _assemble(rows, sums.view(-1, outputs).to(weight.dtype), weight)


def _assemble(rows: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """A tensor like `weight`, from increasing indices into its first two axes."""
    # A zero row would still be moved by an optimiser's momentum.
    kept = values.abs().amax(dim=1).nonzero().squeeze(1)
    rows, num_basis = rows.index_select(0, kept), weight.shape[1]
    features = rows // num_basis
    # Autograd forgets that a gradient is coalesced if its indices are contiguous.
    indices = torch.stack([features, rows.sub(features, alpha=num_basis)], dim=1).t()
    return torch.sparse_coo_tensor(
        indices,
        values.index_select(0, kept),
        weight.shape,
        check_invariants=False,
        is_coalesced=True,
    )
