"""The public functions, textbook and dense: the oracle for tests, and the dense baseline."""

from torch import Tensor

from kasam_ops import functional
from kasam_ops.backends import dense, use_backend
from kasam_ops.checks import check_num_basis, check_tensor
from kasam_ops.grid import GridRange, make_spec, whole_number, with_range

spline_linear = use_backend("reference")(functional.spline_linear)
spline_activation = use_backend("reference")(functional.spline_activation)
spline_conv = use_backend("reference")(functional.spline_conv)
spline_basis = use_backend("reference")(functional.spline_basis)


def dense_basis(
    x: Tensor,
    num_basis: int,
    *,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    derivative: int = 0,
) -> Tensor:
    """All the bases at every value: x [..., C] -> [..., C, num_basis]."""
    check_tensor("x", x)
    spec = make_spec(spline_order, extrapolation)
    check_num_basis(spec, whole_number("num_basis", num_basis, 1))
    spec, bounds = with_range(spec, grid_range, x.shape[-1] if x.dim() else 1, x.device)
    derivative = whole_number("derivative", derivative, 0)
    bases = dense.dense_basis(spec, bounds, x, num_basis, derivative).to(x.dtype)
    return bases if x.dim() else bases.flatten()
