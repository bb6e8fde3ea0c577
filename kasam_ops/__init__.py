"""Fused uniform B-spline operations on tensors."""

import pkgutil

# Run from a checkout, this folder hides the installed package, which holds the compiled kernels.
__path__ = pkgutil.extend_path(__path__, __name__)

from kasam_ops import reference, routing
from kasam_ops.backends import use_backend
from kasam_ops.functional import spline_activation, spline_basis, spline_conv, spline_linear

__all__ = [
    "reference",
    "routing",
    "spline_activation",
    "spline_basis",
    "spline_conv",
    "spline_linear",
    "use_backend",
]
