"""How a layer's weights start."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam_ops.spec import Spec

Layer = TypeVar("Layer", bound=SplineLayer)


def with_empty_weights(kind: type[Layer], *args: Any, **keywords: Any) -> Layer:
    """A layer with its grid set, for a caller that fills the weights. It draws no numbers."""
    layer: Layer = nn.utils.skip_init(kind, *args, **keywords)
    layer._reset_grid()
    return layer


def initialize_edges(layer: SplineLayer, bias: Tensor | None) -> None:
    """Draws a linear or convolution layer's weights so that signals keep their size in depth."""
    weight, spec = layer.spline_weight, layer.spec
    unit = 1 / math.sqrt(max(1, math.prod(weight.shape[:-2])))
    # Noise that shrinks with the cells keeps the initial slopes small on any grid.
    noise = unit * 0.5 / spec.levels(weight.shape[-2])[0].cells
    weight.uniform_(-noise, noise)
    if layer.base_weight is not None:
        # Twice the usual gain, since SiLU has a slope of a half near zero.
        layer.base_weight.uniform_(-2.5 * unit, 2.5 * unit)
    else:
        slopes = torch.empty_like(weight[..., :1, :]).uniform_(-1.5 * unit, 1.5 * unit)
        weight.addcmul_(slopes, ramp(spec).to(weight).unsqueeze(-1))
    if bias is not None:
        bias.zero_()


def ramp(spec: Spec) -> Tensor:
    """Coefficients of a line from -1 to 1 across the range; of a sine, for a periodic spline."""
    (level,) = spec.levels(sum(spec.densities))
    centres = torch.arange(level.num_basis, dtype=torch.float64, device="cpu")
    line = (centres - (spec.order - 1) / 2) * (2 / level.cells) - 1
    return torch.sin(math.pi * line) / math.pi if spec.extrapolation == "periodic" else line
