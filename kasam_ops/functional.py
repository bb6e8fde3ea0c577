"""The public functions on tensors.

They share these keywords. `grid_range` is (lo, hi): two floats, or tensors with one value for
each feature. `spline_order` is the degree, 0 to 5. `extrapolation` is "fade", "constant",
"linear" or "periodic". `derivative` takes that derivative of every basis. The number of cells
follows from K: it is K - spline_order, or K for a periodic spline.
"""

from collections.abc import Sequence

from torch import Tensor

from kasam_ops import basis, contraction
from kasam_ops.checks import check_num_basis, check_tensor
from kasam_ops.grid import GridRange, PerAxis, make_spec, whole_number, with_convolution, with_range


def spline_linear(
    x: Tensor,
    weight: Tensor,
    *,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    derivative: int = 0,
    sparse: bool = False,
    num_basis: int | Sequence[int] = (),
    groups: int = 1,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """y[..., o] = sum over i and k of B_k(x[..., i]) * weight[i, k, o].

    Args:
        x: [..., groups * I].
        weight: [I, K, O].
        sparse: give `weight` a sparse COO gradient.
        num_basis: several grid densities that lie end to end along K; their splines are summed.
        groups: splits the features and the outputs into independent blocks, as in a convolution.
        base_weight: [O, I]; adds `silu(x) @ base_weight.T` in the same kernel.
        bias: [O].
    """
    _check_weight(weight, "[I, K, O]", 3, 3)
    spec = make_spec(spline_order, extrapolation, densities=num_basis, groups=groups, sparse=sparse)
    spec, bounds = with_range(spec, grid_range, weight.shape[0] * spec.groups, weight.device)
    derivative = whole_number("derivative", derivative, 0)
    return contraction.linear(spec, bounds, x, weight, base_weight, bias, derivative)


def spline_activation(
    x: Tensor,
    weight: Tensor,
    *,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    derivative: int = 0,
) -> Tensor:
    """y[..., c] = sum over k of B_k(x[..., c]) * weight[c, k], for x [..., C] and weight [C, K]."""
    _check_weight(weight, "[C, K]", 2, 2)
    features = whole_number("the number of features", weight.shape[0], 1)
    spec = make_spec(spline_order, extrapolation, groups=features)
    spec, bounds = with_range(spec, grid_range, features, weight.device)
    derivative = whole_number("derivative", derivative, 0)
    return contraction.activation(spec, bounds, x, weight, None, derivative)


def spline_conv(
    x: Tensor,
    weight: Tensor,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    derivative: int = 0,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A convolution over one to three axes whose taps are splines. Padding adds nothing.

    Args:
        x: [N, C, *size], or [C, *size].
        weight: [C / groups, *kernel, K, O].
        padding: integers, "valid" or "same".
        base_weight: [O, C / groups, *kernel]; adds a convolution of `silu(x)` in the same kernel.
        bias: [O].
    """
    _check_weight(weight, "[C / groups, *kernel, K, O] with 1 to 3 kernel axes", 4, 6)
    spec = make_spec(spline_order, extrapolation, groups=groups)
    spec = with_convolution(spec, weight.shape[1:-2], stride, padding, dilation)
    spec, bounds = with_range(spec, grid_range, weight.shape[0] * spec.groups, weight.device)
    derivative = whole_number("derivative", derivative, 0)
    return contraction.convolution(spec, bounds, x, weight, base_weight, bias, derivative)


def spline_basis(
    x: Tensor,
    num_basis: int,
    *,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    derivative: int = 0,
) -> tuple[Tensor, Tensor]:
    """The bases that can be non-zero at each value of x.

    Returns:
        `first`, int64 and shaped like x, and `values`, [..., spline_order + 1] in x's dtype, where
        `values[..., j]` is basis `first + j`. That index is always below `num_basis`, except that
        a periodic spline's wraps: take it modulo `num_basis`.
    """
    check_tensor("x", x)
    spec = make_spec(spline_order, extrapolation)
    num_basis = whole_number("num_basis", num_basis, 1)
    check_num_basis(spec, num_basis)
    spec, bounds = with_range(spec, grid_range, x.shape[-1] if x.dim() else 1, x.device)
    return basis.window(spec, bounds, x, num_basis, whole_number("derivative", derivative, 0))


def _check_weight(weight: Tensor, layout: str, fewest_axes: int, most_axes: int) -> None:
    check_tensor("weight", weight)
    if not fewest_axes <= weight.dim() <= most_axes:
        raise ValueError(f"weight must have shape {layout}, got {tuple(weight.shape)}")
