"""The checked entry to the kernels, for a spec that is already built. Layers call these."""

import math

import torch
from torch import Tensor

from kasam_ops import repeats, routing, sparse
from kasam_ops.backends import choice
from kasam_ops.checks import check_convolution_input, check_shapes, check_tensor, output_dtype
from kasam_ops.spec import Call, Spec


def linear(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None = None,
    bias: Tensor | None = None,
    derivative: int = 0,
) -> Tensor:
    """x [..., C] -> [..., O]."""
    axes = x.dim() if isinstance(x, Tensor) else None
    if axes == 2:
        return _contract(spec, bounds, x, weight, base, bias, derivative)
    check_tensor("x", x)
    if axes == 1:
        return _contract(spec, bounds, x.unsqueeze(0), weight, base, bias, derivative).squeeze(0)
    if axes == 0:
        raise ValueError("x must have a last axis of features, got a scalar")
    *leading, features = x.shape
    rows = x.reshape(math.prod(leading), features)
    y = _contract(spec, bounds, rows, weight, base, bias, derivative)
    return y.view(*leading, y.shape[1])


def activation(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None = None,
    derivative: int = 0,
    dim: int = -1,
) -> Tensor:
    """One spline for each index along `dim`: weight [C, K], base [C], and C groups in the spec."""
    check_tensor("x", x)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"x must have an axis {dim} of features, got shape {tuple(x.shape)}")
    if x.shape[dim] != spec.groups:
        raise ValueError(f"expected {spec.groups} features along axis {dim}, got {x.shape[dim]}")
    weight = weight.t().unsqueeze(0)
    base = None if base is None else base.unsqueeze(1)
    dim %= x.dim()
    if dim == x.dim() - 1:
        return linear(spec, bounds, x, weight, base, None, derivative)
    if x.numel() == 0 or x.stride(dim) == 1:
        y = linear(spec, bounds, x.movedim(dim, -1), weight, base, None, derivative)
        return y.movedim(-1, dim)
    # A convolution with one tap reads the trailing axes where they lie.
    pointwise = spec._replace(stride=(1,), dilation=(1,), pad_before=(0,), pad_after=(0,))
    signal = x.reshape(math.prod(x.shape[:dim]), spec.groups, math.prod(x.shape[dim + 1 :]))
    base = None if base is None else base.unsqueeze(2)
    y = _contract(pointwise, bounds, signal, weight.unsqueeze(1), base, None, derivative)
    return y.view(x.shape)


def convolution(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None = None,
    bias: Tensor | None = None,
    derivative: int = 0,
) -> Tensor:
    """x [N, C, *size] or [C, *size] -> [N, O, *output size] or [O, *output size]."""
    axes = len(spec.stride)
    check_convolution_input(x, axes)
    if x.dim() == axes + 2:
        return _contract(spec, bounds, x, weight, base, bias, derivative)
    return _contract(spec, bounds, x.unsqueeze(0), weight, base, bias, derivative).squeeze(0)


def _contract(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
    derivative: int,
) -> Tensor:
    y = repeats.run(spec, bounds, x, weight, base, bias, derivative)
    if y is not None:
        return y
    check_tensor("x", x)
    dtype = output_dtype(x, {"weight": weight, "base_weight": base, "bias": bias})
    check_shapes(spec, bounds, x, weight, base, bias)
    if spec.sparse:
        sparse.refuse_under_ddp(weight)
    call = Call(spec, derivative, choice.name, dtype)
    y = routing.forward(call, bounds, x, None, weight, base, bias)
    repeats.remember(call, bounds, x, weight, base, bias)
    return y


# `torch.fx.symbolic_trace` records these as single calls, as it does `nn.Linear`.
torch.fx.wrap("linear")
torch.fx.wrap("activation")
torch.fx.wrap("convolution")
