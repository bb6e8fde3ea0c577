"""The KARA paper's penalty on spline coefficients, its equations 10 to 14."""

import math

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.tools.layers import spline_layers
from kasam_ops.spec import compute_dtype


def sparsity_loss(module: nn.Module, l1: float = 1.0, entropy: float = 1.0) -> Tensor:
    """The sum over `module`'s spline layers of `l1` * L1 norm + `entropy` * entropy.

    An edge's norm is the mean magnitude of its spline coefficients, and a layer's is the sum over
    its edges. The entropy is that of the edges' shares of that sum; a layer of zeros has none.
    Base weights and biases are not penalised, a shared weight counts once, and a module without
    spline layers gives zero. The result is a scalar in at least float32.
    """
    for name, factor in (("l1", l1), ("entropy", entropy)):
        if not 0 <= factor < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {factor}")
    owners = {layer.spline_weight: layer for layer in spline_layers(module, optional=True).values()}
    total = torch.zeros((), device="cpu")  # a CPU scalar adds to a tensor on any device
    for weight, layer in owners.items():
        norms = edge_norms(layer)
        layer_norm = norms.sum()
        total = total + l1 * layer_norm
        if entropy:
            total = total + entropy * _entropy(norms, layer_norm, weight.dtype)
    return total


def edge_norms(layer: SplineLayer) -> Tensor:
    """Each edge's mean absolute coefficient, shaped as `edge_mask` is."""
    weight, axis = layer.spline_weight, layer.basis_axis
    # Not `mean`, whose backward pass would divide a tensor as large as the weight.
    norms = weight.abs().sum(axis, dtype=compute_dtype(weight.dtype)) / weight.shape[axis]
    return norms.full_tensor() if hasattr(norms, "full_tensor") else norms  # sharded by FSDP


def _entropy(norms: Tensor, layer_norm: Tensor, weight_dtype: torch.dtype) -> Tensor:
    tiny = torch.finfo(norms.dtype).tiny
    # The gradient can reach -log(tiny) / layer_norm. Where that would overflow, the layer counts
    # as zero.
    vanished = layer_norm < -2 * math.log(tiny) / torch.finfo(weight_dtype).max
    shares = norms / layer_norm.masked_fill(vanished, math.inf)
    return -(shares * (shares + tiny).log()).sum()
