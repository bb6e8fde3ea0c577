"""Other ways to compute one of our layers, each holding a copy of its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.layers.conv import SplineConv
from kasam_ops import spline_activation, spline_conv, spline_linear, use_backend


class OnBackend(nn.Module):
    """`layer` on a named back end."""

    def __init__(self, layer: nn.Module, backend: str) -> None:
        super().__init__()
        self.layer, self.backend = layer, backend

    def forward(self, x: Tensor) -> Tensor:
        with use_backend(self.backend):
            return self.layer(x)


class ByFunction(nn.Module):
    """`layer`, on the range (-1, 1), through its function in `kasam_ops`."""

    def __init__(self, layer: SplineLayer) -> None:
        super().__init__()
        for name, weight in layer.named_parameters():
            self.register_parameter(name, weight)
        self.function: Callable[..., Tensor] = spline_linear
        self.keywords: dict[str, Any] = {
            "spline_order": layer.spline_order,
            "extrapolation": layer.extrapolation,
        }
        if isinstance(layer, SplineActivation):
            self.function = spline_activation
        elif isinstance(layer, SplineConv):
            self.function = spline_conv
            self.keywords |= {
                "stride": layer.stride,
                "padding": layer.padding,
                "groups": layer.groups,
            }

    def forward(self, x: Tensor) -> Tensor:
        weights = dict(self._parameters)
        return self.function(x, weights.pop("spline_weight"), **weights, **self.keywords)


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
