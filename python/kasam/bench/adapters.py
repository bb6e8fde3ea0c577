"""Other ways to compute one of our layers, each holding a copy of its weights."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam_ops import use_backend


class OnBackend(nn.Module):
    """`layer` on a named back end."""

    def __init__(self, layer: SplineLayer, backend: str) -> None:
        super().__init__()
        self.layer, self.backend = layer, backend

    def forward(self, x: Tensor) -> Tensor:
        with use_backend(self.backend):
            return self.layer(x)


class WithBaseTerm(nn.Module):
    """A module that computes a linear layer's spline term, plus its SiLU term and bias."""

    def __init__(self, spline: nn.Module, layer: SplineLayer) -> None:
        super().__init__()
        self.spline = spline
        self.base_weight = copy.deepcopy(layer.base_weight)
        self.bias = copy.deepcopy(getattr(layer, "bias", None))

    def forward(self, x: Tensor) -> Tensor:
        if self.base_weight is None:
            return self.spline(x)
        return self.spline(x) + F.linear(F.silu(x), self.base_weight, self.bias)


class Inkan(nn.Module):
    """A cubic `SplineLinear` on the range (-1, 1) as inkan's `KANLayer`, which has no bias."""

    def __init__(self, layer: SplineLayer, compiled: bool) -> None:
        import inkan  # type: ignore[import-untyped, import-not-found, unused-ignore]

        super().__init__()
        assert layer.base_weight is not None
        weight = layer.spline_weight.detach()
        inputs, num_basis, outputs = weight.shape
        self.layer = inkan.KANLayer(inputs, outputs, num_basis - 3, compile_basis=compiled)
        packed = torch.cat([weight.flatten(0, 1).t(), layer.base_weight.detach()], dim=1)
        self.layer.to(weight).weight = nn.Parameter(packed)
        self.bias = copy.deepcopy(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.bias


class Torchcurves(nn.Module):
    """A linear layer's spline term inside the range (-1, 1), as a sum of torchcurves' curves."""

    def __init__(self, layer: SplineLayer) -> None:
        from torchcurves.functional import (  # type: ignore[import-untyped, import-not-found, unused-ignore]
            bspline_curves,
        )

        super().__init__()
        self.curves, self.order = bspline_curves, layer.spline_order
        self.control_points = copy.deepcopy(layer.spline_weight)
        cells = self.control_points.shape[1] - self.order
        steps = torch.arange(-self.order, cells + self.order + 1, dtype=torch.float64)
        self.knots = (steps * (2 / cells) - 1).to(self.control_points.detach())

    def forward(self, x: Tensor) -> Tensor:
        return self.curves(x, self.control_points, self.knots, self.order).sum(1)
