"""Takes a call through the innermost `torch.func` transform, and routes it again without that one.

A `setup_context` Function would do this too, but takes a millisecond for each transform, and is
wrong under nested forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.forward_ad import make_dual

import kasam_ops  # routing imports this module, so it is looked up at call time
from kasam_ops import autograd, batching, derivatives
from kasam_ops.backends import portable
from kasam_ops.spec import Call, Gradients, Wanted
from kasam_ops.torch_internals import Transform, tangent_of

Tensors = Sequence[Tensor | None]


class _Rules(NamedTuple):
    """Each takes the call, and for the backward op what is wanted, as its last arguments."""

    run: Callable[..., Tensors]
    batched: Callable[..., list[batching.Batched]]
    tangents: Callable[..., Tensors]
    record: Callable[..., Tensors]
    stock: Callable[..., Tensors]


_FORWARD = _Rules(
    lambda tensors, call: [kasam_ops.routing.forward(call, *tensors)],
    batching.forward,
    lambda tensors, tangents, call: [derivatives.forward_tangent(call, tensors, tangents)],
    autograd.record_forward,
    lambda tensors, call: [portable.evaluate(call, *tensors)],
)
_BACKWARD = _Rules(
    lambda tensors, call, wanted: kasam_ops.routing.backward(call, wanted, *tensors),
    batching.backward,
    lambda tensors, tangents, call, wanted: derivatives.backward_tangents(
        call, wanted, tensors, tangents
    ),
    autograd.record_backward,
    lambda tensors, *head: portable.gradients(*head, *tensors),
)


def forward(call: Call, *tensors: Tensor | None) -> Tensor:
    y: Any = _through_transform(_FORWARD, tensors, call)[0]
    return y


def backward(call: Call, wanted: Wanted, *tensors: Tensor | None) -> Gradients:
    x, weight, base, bias = _through_transform(_BACKWARD, tensors, call, wanted)
    return x, weight, base, bias


def _through_transform(rules: _Rules, tensors: Tensors, *head: Any) -> Tensors:
    transform = Transform()
    through = _vmap if transform.is_vmap else _jvp if transform.is_jvp else _grad
    return through(transform, rules, tensors, head)


def _vmap(transform: Transform, rules: _Rules, tensors: Tensors, head: Sequence[Any]) -> Tensors:
    pairs = ((None, None) if each is None else transform.unbatch(each) for each in tensors)
    inner, dims = zip(*pairs, strict=True)
    count = transform.batch_size()
    with transform:
        if all(dim is None for dim in dims):
            return rules.run(inner, *head)
        results = rules.batched(count, dims, inner, *head)
    return [None if each is None else transform.batch(*each) for each in results]


def _grad(transform: Transform, rules: _Rules, tensors: Tensors, head: Sequence[Any]) -> Tensors:
    tensors = _each(transform.lift, tensors)
    if kasam_ops.routing.has_tangents(tensors):  # made inside this `grad`: unwrapping drops them
        return rules.stock(tensors, *head)
    inner = _each(transform.unwrap, tensors)
    with transform:
        results = rules.run(inner, *head)
    results = _each(transform.wrap, results)
    if autograd.is_recording(tensors):
        results = transform.record(rules.record, (head[0], results), *head[1:], *tensors)
    return results


def _jvp(transform: Transform, rules: _Rules, tensors: Tensors, head: Sequence[Any]) -> Tensors:
    tensors = _each(transform.lift, tensors)
    tangents = _each(transform.unwrap, _each(tangent_of, tensors))
    inner = _each(transform.unwrap, tensors)
    with transform:
        results = rules.run(inner, *head)
        tangents = rules.tangents(inner, tangents, *head)
    pairs = zip(_each(transform.wrap, results), _each(transform.wrap, tangents), strict=True)
    return [
        value if value is None or tangent is None else make_dual(value, tangent, level=0)
        for value, tangent in pairs
    ]


def _each(function: Callable[[Tensor], Tensor | None], tensors: Tensors) -> Tensors:
    return [None if each is None else function(each) for each in tensors]
