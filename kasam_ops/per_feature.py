"""Splines one feature at a time, with no sum over the features.

Coefficients here are [K, C, R]: feature c has R curves, one for each edge that leaves it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kasam_ops import contraction, routing
from kasam_ops.backends import choice
from kasam_ops.spec import Call, Spec, Wanted

CHUNK_ELEMENTS = 2**20


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Runs of items that hold a bounded number of elements."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_each))
    return (slice(start, start + step) for start in range(0, count, step))


def from_weight(weight: Tensor, groups: int) -> Tensor:
    """[I, *kernel, K, O] -> [K, C, R], where a feature's curves run over (*kernel, O / groups)."""
    inputs, *kernel, num_basis, outputs = weight.shape
    taps, each = math.prod(kernel), outputs // groups
    split = weight.reshape(inputs, taps, num_basis, groups, each)
    return split.permute(2, 3, 0, 1, 4).reshape(num_basis, groups * inputs, taps * each)


def to_weight(coefficients: Tensor, shape: torch.Size, groups: int) -> Tensor:
    """The inverse of `from_weight`, for a weight of `shape` but any K."""
    inputs, *kernel, _, outputs = shape
    num_basis = len(coefficients)
    split = coefficients.reshape(num_basis, groups, inputs, math.prod(kernel), outputs // groups)
    return split.permute(2, 3, 0, 1, 4).reshape(inputs, *kernel, num_basis, outputs)


def evaluate(spec: Spec, bounds: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    """Every curve at its feature's values: x [N, C] -> [N, C, R]."""
    num_basis, features, curves = coefficients.shape
    if not features:
        return x.new_zeros(len(x), 0, curves)
    weight = coefficients.reshape(1, num_basis, features * curves)
    with torch.autocast(x.device.type, enabled=False):
        y = contraction.linear(_grouped(spec, features), bounds.contiguous(), x, weight)
    return y.view(len(x), features, curves)


def project(spec: Spec, bounds: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """The transpose of `evaluate`: each basis's products with values [N, C, R], summed over N."""
    _, features, curves = values.shape
    backend = "torch" if choice.name == "reference" else choice.name
    call = Call(_grouped(spec, features), 0, backend, values.dtype)
    weight = values.new_empty(1, sum(spec.densities), features * curves)
    wanted = Wanted(x=False, weight=True, base=False, bias=False)
    operands = bounds.contiguous(), x, None, weight, None, values.flatten(1)
    sums = routing.backward(call, wanted, *operands)[1]
    assert sums is not None
    return sums.view(-1, features, curves)


def _grouped(spec: Spec, features: int) -> Spec:
    return Spec(spec.order, spec.extrapolation, spec.densities, groups=features)
