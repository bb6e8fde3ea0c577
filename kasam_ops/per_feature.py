"""Splines one feature at a time, with no sum over the features.

Coefficients here are [K, C, R]: feature c has R curves, one for each edge that leaves it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kasam_ops import contraction, routing
from kasam_ops.backends import choice
from kasam_ops.grid import bounds_dtype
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


def mean_squares(
    spec: Spec,
    bounds: Tensor,
    x: Tensor,
    coefficients: Tensor,
    activated: Tensor | None,
    base: Tensor | None,
) -> Tensor:
    """The mean over x [N, C] of (curve + activated [N, C] * base [C, R]) squared, as [C, R]."""
    num_basis, features, curves = coefficients.shape
    device = x.device if bounds_dtype(x.device) == torch.float64 else torch.device("cpu")

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(device).double().contiguous()

    means = x.new_zeros(features, curves)
    if not curves:
        return means
    # With more curves than bases, the sums of the bases' products serve all the curves.
    by_bases = curves > num_basis
    for part in chunks(features, num_basis * curves):
        own, ends = wide(coefficients[:, part]), wide(bounds[:, part])
        summed = identity(own) if by_bases else own
        products, mixed = torch.zeros_like(summed), torch.zeros_like(own[..., :1])
        base_squares = torch.zeros_like(mixed[0])
        for rows in chunks(len(x), summed[0].numel()):
            points = wide(x[rows, part])
            products += project(spec, ends, points, evaluate(spec, ends, points, summed))
            if activated is not None:
                values = wide(activated[rows, part]).unsqueeze(-1)
                mixed += project(spec, ends, points, values)
                base_squares += values.square().sum(0)
        if by_bases:
            products = (products.transpose(0, 1) @ own.transpose(0, 1)).transpose(0, 1)
        sums = (own * products).sum(0)
        if base is not None:
            weights = wide(base[part])
            sums += weights * (2 * (own * mixed).sum(0) + weights * base_squares)
        means[part] = (sums / len(x)).clamp(min=0).to(means.dtype)
    return means


def identity(coefficients: Tensor) -> Tensor:
    """Coefficients [K, C, K] whose curves are the bases themselves."""
    num_basis, features, _ = coefficients.shape
    eye = torch.eye(num_basis, dtype=coefficients.dtype, device=coefficients.device)
    return eye.unsqueeze(1).repeat(1, features, 1)


def _grouped(spec: Spec, features: int) -> Spec:
    return Spec(spec.order, spec.extrapolation, spec.densities, groups=features)
