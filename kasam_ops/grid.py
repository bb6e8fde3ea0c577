"""Turns users' grid and convolution arguments into a checked `Spec`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kasam_ops.spec import EXTRAPOLATIONS, MAX_BASIS, MAX_DENSITIES, MAX_ORDER, Spec
from kasam_ops.torch_internals import assert_async, is_readable, is_transforming

GridRange = Sequence[float | Tensor] | Tensor
PerAxis = int | Sequence[int]

# Kernels multiply these by sizes and strides, in 64 bits.
_MAX_PER_AXIS = 2**31 - 1


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int, or an error that names the argument."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < least or (most is not None and number > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}, got {number}")
    return number


def per_axis(name: str, value: PerAxis, axes: int, least: int) -> tuple[int, ...]:
    """One whole number for each spatial axis."""
    values = _one_or_several(value)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes} of them, got {value!r}")
    numbers = tuple(whole_number(name, each, least) for each in values)
    if any(number > _MAX_PER_AXIS for number in numbers):
        raise ValueError(f"{name} must be at most {_MAX_PER_AXIS}, got {value!r}")
    return numbers * (axes // len(values))


def make_spec(
    spline_order: int,
    extrapolation: str,
    *,
    densities: int | Sequence[int] = (),
    groups: int = 1,
    sparse: bool = False,
) -> Spec:
    """A spec with no spatial axes, on the default range."""
    order = whole_number("spline_order", spline_order, 0, MAX_ORDER)
    if extrapolation not in EXTRAPOLATIONS:
        raise ValueError(f"extrapolation must be one of {EXTRAPOLATIONS}, got {extrapolation!r}")
    densities = _one_or_several(densities)
    if len(densities) > MAX_DENSITIES:
        raise ValueError(f"num_basis takes at most {MAX_DENSITIES} densities, got {len(densities)}")
    fewest = 1 if extrapolation == "periodic" else order + 1
    return Spec(
        order,
        extrapolation,
        tuple(whole_number("num_basis", each, fewest, MAX_BASIS) for each in densities),
        groups=whole_number("groups", groups, 1),
        sparse=bool(sparse),
    )


def with_convolution(
    spec: Spec, kernel: Sequence[int], stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> Spec:
    """`spec` with spatial axes, from arguments as `torch.nn.functional.conv2d` takes them."""
    axes = len(kernel)
    strides = per_axis("stride", stride, axes, 1)
    dilations = per_axis("dilation", dilation, axes, 1)
    if not isinstance(padding, str):
        before = after = per_axis("padding", padding, axes, 0)
    elif padding == "valid":
        before = after = (0,) * axes
    elif padding == "same":
        if any(step != 1 for step in strides):
            raise ValueError(f"padding='same' needs a stride of 1, got {stride!r}")
        totals = [dilations[axis] * (kernel[axis] - 1) for axis in range(axes)]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    else:
        raise ValueError(f"padding must be integers, 'valid' or 'same', got {padding!r}")
    return spec._replace(stride=strides, dilation=dilations, pad_before=before, pad_after=after)


def with_range(
    spec: Spec, grid_range: GridRange, features: int, device: torch.device
) -> tuple[Spec, Tensor | None]:
    """Puts a range of two floats in the spec, and a per-feature range in `bounds`."""
    lo, hi = _ends(grid_range)
    if isinstance(lo, Tensor) or isinstance(hi, Tensor):
        return spec, make_bounds(grid_range, features, device)
    if not 0 < hi - lo < math.inf:
        raise ValueError(f"grid_range must be finite with lo < hi, got ({lo}, {hi})")
    return spec._replace(lo=float(lo), hi=float(hi)), None


def bounds_dtype(device: torch.device) -> torch.dtype:
    """The widest float that `device` has."""
    return torch.float32 if device.type == "mps" else torch.float64


def make_bounds(grid_range: GridRange, features: int, device: torch.device) -> Tensor:
    """Each feature's lo and hi as a checked [2, features] tensor."""
    dtype = bounds_dtype(device)
    rows = []
    for end in _ends(grid_range):
        if not isinstance(end, Tensor):
            rows.append(torch.full((features,), end, dtype=dtype, device=device))
            continue
        if end.requires_grad and torch.is_grad_enabled():
            raise ValueError("grid_range gets no gradient, but it requires one: detach it")
        if end.dim() != 0 and end.shape != (features,):
            raise ValueError(
                f"grid_range must have one value for each of {features} features, "
                f"got shape {tuple(end.shape)}"
            )
        rows.append(end.to(device, dtype).expand(features))
    bounds = torch.stack(rows)
    check_bounds(bounds)
    return bounds


def check_bounds(bounds: Tensor) -> None:
    """Refuses a range that is empty, reversed or not finite."""
    width = bounds[1] - bounds[0]
    valid = (width > 0) & (width < math.inf)
    message = "grid_range must be finite with lo < hi"
    if is_readable(bounds):
        if not valid.all():
            feature = int(valid.logical_not().nonzero()[0])
            lo, hi = bounds[:, feature].tolist()
            raise ValueError(f"{message}, got ({lo}, {hi}) for feature {feature}")
    elif not is_transforming():
        assert_async(valid.all(), message)


def _is_ordered(value: Any) -> bool:
    """Whether `value` is a sequence, or an array or tensor with an axis."""
    if isinstance(value, int):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _one_or_several(value: Any) -> list[Any]:
    return list(value) if _is_ordered(value) else [value]


def _ends(grid_range: GridRange) -> tuple[Any, Any]:
    if not _is_ordered(grid_range) or len(grid_range) != 2:
        raise ValueError(f"grid_range must be a pair (lo, hi), got {grid_range!r}")
    ends = [grid_range[0], grid_range[1]]
    for end in ends:
        if isinstance(end, str) or end is None:
            raise TypeError(f"grid_range must hold numbers or tensors, got {grid_range!r}")
    lo, hi = (
        end
        if isinstance(end, int | float | Tensor)
        else torch.tensor(end, dtype=torch.float64, device="cpu")
        for end in ends
    )
    return lo, hi
