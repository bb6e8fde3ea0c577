"""The derivatives of the forward and backward calls, in terms of those two calls.

Both are partial contractions of sum(scale * B^(d)(x) * weight * grad), so each of their
derivatives is one of them again, at d - 1, d or d + 1: every order runs on the same kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops.spec import ONLY_X, Call, Wanted

Maybe = Tensor | None


def of_forward(
    call: Call, saved: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> tuple[Maybe, ...]:
    """Gradients for (x, scale, weight, base, bias); `saved` is (bounds, x, scale, weight, base)."""
    backward = kasam_ops.routing.backward
    need_x, need_scale, need_weight, need_base, need_bias = needs
    grad_x = grad_scale = grad_weight = grad_base = grad_bias = None
    if need_x or need_weight or need_base or need_bias:
        wanted = Wanted(need_x, need_weight, need_base, need_bias)
        grad_x, grad_weight, grad_base, grad_bias = backward(call, wanted, *saved, grad)
    scale = saved[2]
    if scale is not None:
        if grad_x is not None:
            grad_x = grad_x * scale
        if need_scale:
            # A scale only arises from differentiating grad_x, so d - 1 is not negative.
            grad_scale = backward(call.differentiated(-1), ONLY_X, *saved, grad)[0]
    return grad_x, grad_scale, grad_weight, grad_base, grad_bias


def of_backward(
    call: Call, saved: Sequence[Any], needs: Sequence[bool], cotangents: Sequence[Maybe]
) -> tuple[Maybe, ...]:
    """Gradients for (x, scale, weight, base, grad); `saved` is bounds and then those five."""
    forward = kasam_ops.routing.forward
    bounds, x, scale, weight, base, grad = saved
    need_x, need_scale, need_weight, need_base, need_grad = needs
    for_x, for_weight, for_base, for_bias = cotangents
    grad_x = grad_scale = grad_weight = grad_base = grad_grad = None

    if for_x is not None:
        # <for_x, grad_x> is the next derivative's forward call, scaled by for_x.
        steeper, operands = call.differentiated(), (bounds, x, for_x, weight, base)
        grad_x, _, grad_weight, grad_base, _ = of_forward(
            steeper, operands, (need_x, False, need_weight, need_base, False), grad
        )
        if need_grad:
            grad_grad = forward(steeper, *operands, None)

    if for_weight is not None or for_base is not None or for_bias is not None:
        # The parameters' cotangents act as the parameters of another forward call.
        operands = (bounds, x, scale, _as_weight(for_weight, weight), for_base)
        more_x, grad_scale, *_ = of_forward(
            call, operands, (need_x, need_scale, False, False, False), grad
        )
        grad_x = _add(grad_x, more_x)
        if need_grad:
            grad_grad = _add(grad_grad, forward(call, *operands, for_bias))

    return grad_x, grad_scale, grad_weight, grad_base, grad_grad


def forward_tangent(call: Call, tensors: Sequence[Any], tangents: Sequence[Maybe]) -> Maybe:
    """y's tangent, from those of (bounds, x, scale, weight, base, bias)."""
    forward = kasam_ops.routing.forward
    bounds, x, scale, weight, base = tensors[:5]
    of_x, of_scale, of_weight, of_base, of_bias = _usable(tangents, (*tensors[:5], weight))
    total = None
    if of_x is not None:
        total = forward(call.differentiated(), bounds, x, _times(of_x, scale), weight, base, None)
    if of_scale is not None:
        total = _add(total, forward(call, bounds, x, of_scale, weight, base, None))
    if of_weight is not None or of_base is not None or of_bias is not None:
        of_weight = _as_weight(of_weight, weight)
        total = _add(total, forward(call, bounds, x, scale, of_weight, of_base, of_bias))
    return total


def backward_tangents(
    call: Call, wanted: Wanted, tensors: Sequence[Any], tangents: Sequence[Maybe]
) -> tuple[Maybe, ...]:
    """The gradients' tangents, from those of (bounds, x, scale, weight, base, grad)."""
    backward = kasam_ops.routing.backward
    bounds, x, scale, weight, base, grad = tensors
    of_x, of_scale, of_weight, of_base, of_grad = _usable(tangents, tensors)
    terms: list[Sequence[Maybe]] = [(None,) * 4]
    if of_grad is not None:
        terms.append(backward(call, wanted, bounds, x, scale, weight, base, of_grad))
    if of_x is not None and any(wanted[:3]):
        operands = (bounds, x, _times(of_x, scale), weight, base, grad)
        slope, *others = backward(call.differentiated(), wanted._replace(bias=False), *operands)
        terms.append((None if slope is None else slope * of_x, *others))
    if of_scale is not None and (wanted.weight or wanted.base):
        weights = wanted._replace(x=False, bias=False)
        terms.append(backward(call, weights, bounds, x, of_scale, weight, base, grad))
    if wanted.x and (of_weight is not None or of_base is not None):
        of_weight = _as_weight(of_weight, weight)
        terms.append(backward(call, ONLY_X, bounds, x, None, of_weight, of_base, grad))
    return tuple(functools.reduce(_add, each) for each in zip(*terms, strict=True))


def _usable(tangents: Sequence[Maybe], tensors: Sequence[Any]) -> list[Maybe]:
    """The tangents after the bounds', as a kernel can read them. PyTorch checks only the shape."""
    if tangents[0] is not None:
        raise ValueError("the grid gets no derivative, but it has a tangent: detach it")
    pairs = zip(tangents[1:], tensors[1:], strict=True)
    return [
        tangent
        if tangent is None or (tangent.dtype, tangent.device) == (like.dtype, like.device)
        else tangent.to(like.device, like.dtype)
        for tangent, like in pairs
    ]


def _as_weight(change: Maybe, weight: Tensor) -> Tensor:
    if change is None:
        return weight.new_zeros(()).expand_as(weight)
    return change.to_dense() if change.is_sparse else change


def _times(tensor: Tensor, scale: Maybe) -> Tensor:
    return tensor if scale is None else tensor * scale


def _add(first: Maybe, second: Maybe) -> Maybe:
    if first is None or second is None:
        return second if first is None else first
    return first + second
