"""Spline (KAN) layers and models for PyTorch, on fused B-spline kernels."""

from kasam import convert, optim, plot
from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.layers.conv import SplineConv1d, SplineConv2d, SplineConv3d
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam.models.correction import LocalCorrection
from kasam.models.kara import KARA
from kasam.models.kasam import KASAM
from kasam.rehearsal import PseudoRehearsal
from kasam.samplers import AwayFrom, UniformSampler
from kasam.sparsity import sparsity_loss
from kasam.tools.curves import curves, edge_strengths
from kasam.tools.fit_range import fit_range
from kasam.tools.out_of_range import out_of_range
from kasam.tools.prune import prune
from kasam.tools.refine import refine
from kasam.tools.replace_linear import replace_linear

__version__ = "0.1.0"

# The KARA paper's names.
LA = SplineLinear
SILA = SplineConv2d

__all__ = [
    "KARA",
    "KASAM",
    "LA",
    "SAM",
    "SILA",
    "AwayFrom",
    "LocalCorrection",
    "PseudoRehearsal",
    "SplineActivation",
    "SplineConv1d",
    "SplineConv2d",
    "SplineConv3d",
    "SplineLayer",
    "SplineLinear",
    "UniformSampler",
    "convert",
    "curves",
    "edge_strengths",
    "fit_range",
    "optim",
    "out_of_range",
    "plot",
    "prune",
    "refine",
    "replace_linear",
    "sparsity_loss",
]
