"""Dense bases from SciPy and scikit-learn, which share no code with kasam."""

import numpy as np
import torch
from scipy.interpolate import BSpline
from sklearn.preprocessing import SplineTransformer


def scipy_basis(
    x, num_basis, grid_range=(-1.0, 1.0), spline_order=3, extrapolation="fade", derivative=0
):
    """x [...] -> float64 [..., num_basis]. The keywords are the ops', with one range for all."""
    (lo, hi), order = grid_range, spline_order
    points = x.detach().double().numpy()
    cells = num_basis if extrapolation == "periodic" else num_basis - order
    # Spare bases with zero coefficients stretch SciPy's base interval over the fading ends.
    spare = order + 1 if extrapolation == "fade" else 0
    knots = lo + np.arange(-order - spare, cells + order + spare + 1) * (hi - lo) / cells
    coefficients = np.eye(num_basis)[np.arange(cells + order) % num_basis]
    coefficients = np.pad(coefficients, ((spare, spare), (0, 0)))
    spline = BSpline(
        knots, coefficients, order, "periodic" if extrapolation == "periodic" else True
    )

    if extrapolation in ("fade", "periodic"):
        return torch.from_numpy(spline(points, derivative))
    nearest = points.clip(lo, hi)
    beyond = (points - nearest)[..., None]
    bases = spline(nearest, derivative)
    if extrapolation == "linear" and derivative == 0:
        bases = bases + beyond * spline(nearest, 1)
    elif derivative > (extrapolation == "linear"):
        bases = np.where(beyond == 0, bases, 0)
    return torch.from_numpy(bases)


def sklearn_basis(x, cells, grid_range, spline_order, extrapolation):
    """x [N, C] -> float64 [N, C, K], for a range of two tensors with a value for each feature."""
    knots = np.linspace(grid_range[0].numpy(), grid_range[1].numpy(), cells + 1)
    columns = [
        SplineTransformer(
            degree=spline_order, knots=knots[:, [feature]], extrapolation=extrapolation
        ).fit_transform(x.detach().double().numpy()[:, [feature]])
        for feature in range(x.shape[1])
    ]
    return torch.from_numpy(np.stack(columns, axis=1))


def spread(first, values, num_basis):
    """The result of `spline_basis` as [..., num_basis]."""
    rows = (first.unsqueeze(-1) + torch.arange(values.shape[-1])) % num_basis
    return values.new_zeros(*first.shape, num_basis).scatter_add(-1, rows, values)
