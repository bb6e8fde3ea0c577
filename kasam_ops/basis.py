"""Each value's window of order + 1 bases, as `spline_basis` returns it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops import local_basis
from kasam_ops.backends import choice, cpu, dense, selects_cpu
from kasam_ops.spec import Call, Spec, compute_dtype
from kasam_ops.torch_internals import eager_apply

Window = tuple[Tensor, Tensor]


def window(spec: Spec, bounds: Tensor | None, x: Tensor, num_basis: int, derivative: int) -> Window:
    """The first index and the values, for x [..., C]."""
    if x.dim() == 0:
        first, values = window(spec, bounds, x.unsqueeze(0), num_basis, derivative)
        return first[0], values[0]
    return routed(Call(spec, derivative, choice.name, x.dtype), bounds, x, num_basis)


def routed(call: Call, bounds: Tensor | None, x: Tensor, num_basis: int) -> Window:
    routing = kasam_ops.routing
    route = routing.choose_route((bounds, x))
    eager = route is routing.KERNEL or route is routing.AUTOGRAD
    has_kernel = eager and call.backend != "reference" and not x.is_meta and x.numel()
    if has_kernel and selects_cpu(call.backend, x.device):
        run = _natively if route is routing.KERNEL else _differentiably
        return run(call, bounds, x, num_basis)
    return _in_stock_operators(call, bounds, x, num_basis)


def _natively(call: Call, bounds: Tensor | None, x: Tensor, num_basis: int) -> Window:
    first = x.new_empty(x.shape, dtype=torch.int64)
    values = x.new_empty((*x.shape, call.spec.order + 1))
    features = 1 if bounds is None else x.shape[-1]
    cpu.basis(call, bounds, x.reshape(-1, features), num_basis, first, values)
    return first, values


class _NativeWindow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, bounds: Tensor | None, x: Tensor, num_basis: int) -> Window:
        ctx.arguments = call, bounds, num_basis
        ctx.save_for_backward(x)
        return _natively(call, bounds, x, num_basis)

    @staticmethod
    def backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, bounds, num_basis = ctx.arguments
        (x,) = ctx.saved_tensors
        slopes = routed(call.differentiated(), bounds, x.to(compute_dtype(x.dtype)), num_basis)[1]
        return None, None, (grad * slopes).sum(-1).to(x.dtype), None


_differentiably: Callable[..., Window] = eager_apply(_NativeWindow)


def _in_stock_operators(call: Call, bounds: Tensor | None, x: Tensor, num_basis: int) -> Window:
    spec = call.spec
    cells, taps = num_basis - spec.overhang, spec.order + 1
    precise = x.to(compute_dtype(x.dtype))
    position = local_basis.locate(spec, cells, precise, *local_basis.range_ends(spec, bounds, x))
    cell = position.cell.long()
    first = cell.clamp(0, cells - 1)
    steps = torch.arange(taps, device=x.device)
    if call.backend == "reference":
        # A periodic basis that wraps onto itself appears once, with its whole value.
        bases = dense.dense_basis(spec, bounds, x, num_basis, call.derivative)
        values = bases.gather(-1, (first.unsqueeze(-1) + steps) % num_basis) * (steps < num_basis)
        return first, values.to(x.dtype)
    values = local_basis.local_values(spec, position, call.derivative)
    if spec.extrapolation == "fade":
        # Beyond the range the window stays at the end of the grid while the bases slide out.
        source = (first - cell).unsqueeze(-1) + steps
        present = (source >= 0) & (source < taps)
        values = torch.where(present, values.gather(-1, source.clamp(0, taps - 1)), 0)
    return first, values.to(x.dtype)
