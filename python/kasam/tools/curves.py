"""The learned edge functions, and their strengths, as tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.tools.layers import as_weight, base_by_feature, coefficients_by_feature, spline_layers
from kasam.tools.probe import Probe
from kasam_ops import per_feature
from kasam_ops.grid import whole_number
from kasam_ops.spec import compute_dtype

Indices = int | Sequence[int] | Tensor | slice
_FEWEST_POINTS = 64


class Curves(NamedTuple):
    """Edge functions at some points."""

    x: Tensor  # [points, features]
    y: Tensor  # [points, features, *kernel, outputs / groups]; an activation's is like x


@torch.no_grad()
def curves(
    layer: SplineLayer,
    points: int | Tensor = 200,
    *,
    features: Indices = slice(None),
    base: bool = True,
) -> Curves:
    """A layer's edge functions. A linear layer's output is `y.sum(1)` plus its bias.

    Args:
        points: a number of even steps across each feature's range, or the places themselves,
            as [points] or [points, all features].
        features: the input features to evaluate.
        base: include the base term.
    """
    if not isinstance(layer, SplineLayer):
        raise TypeError(f"layer must be a spline layer, got {type(layer).__name__}")
    count = layer.grid.shape[1]
    if not isinstance(points, Tensor):
        points = across_range(layer, whole_number("points", points, 2))
    if points.dim() != 1 and points.shape[1:] != (count,):
        raise ValueError(f"points must have shape [N] or [N, {count}], got {tuple(points.shape)}")
    edges = EdgeFunctions(layer, points.unsqueeze(1) if points.dim() == 1 else points, base)
    if not isinstance(features, slice | Tensor):
        features = [features] if isinstance(features, int) else list(features)
    y = edges.at(features)
    if isinstance(layer, SplineActivation):
        return Curves(edges.x[:, features], y.squeeze(-1))
    *kernel, _, outputs = layer.spline_weight.shape[1:]
    return Curves(edges.x[:, features], y.unflatten(2, (*kernel, outputs // layer.spec.groups)))


def edge_strengths(
    module: nn.Module, x: Any = None, *args: Any, **kwargs: Any
) -> dict[str, Tensor]:
    """Each edge function's root mean square, base term included, by layer name.

    The mean is over the layer's range or, given `x`, over what `module(x, ...)` sends the layer.
    A layer's strengths are shaped like its `spline_weight` without the axis of bases.
    """
    inputs = {} if x is None else Probe(module, (x, *args), kwargs).inputs()
    return {
        name: as_weight(layer, strengths(layer, inputs.get(layer))[None]).squeeze(layer.basis_axis)
        for name, layer in spline_layers(module).items()
    }


@torch.no_grad()
def strengths(layer: SplineLayer, rows: Tensor | None) -> Tensor:
    """One layer's strengths over its range or over `rows`, as [features, edges that leave it]."""
    edges = EdgeFunctions(layer, points_for_a_mean(layer, rows))
    activated = None if edges.base is None else edges.activated
    squares = per_feature.mean_squares(
        layer.spec, layer.grid, edges.x, edges.coefficients, activated, edges.base
    )
    return squares.sqrt()


def points_for_a_mean(layer: SplineLayer, rows: Tensor | None) -> Tensor:
    """`rows`, or without them enough points to stand for the range."""
    count = max(_FEWEST_POINTS, 2 * max(layer.spec.densities))
    return across_range(layer, count) if rows is None else rows


def across_range(layer: SplineLayer, count: int) -> Tensor:
    """[count, features] even steps from each feature's lo to its hi."""
    lo, hi = layer.grid
    return torch.lerp(lo, hi, torch.arange(count).to(lo).unsqueeze(1) / (count - 1))


class EdgeFunctions:
    """A layer's edges at x [points, features], to be evaluated a few at a time."""

    @torch.no_grad()
    def __init__(self, layer: SplineLayer, x: Tensor, base: bool = True) -> None:
        self.layer, self.coefficients = layer, coefficients_by_feature(layer)
        dtype = self.coefficients.dtype
        self.x = x.to(layer.grid.device, compute_dtype(dtype)).expand(-1, layer.grid.shape[1])
        self.base = base_by_feature(layer) if base else None
        if self.base is not None and layer.base_activation is not None:
            # An activation with parameters takes their dtype, and all the features at once.
            activation = layer.base_activation
            learned = isinstance(activation, nn.Module) and list(activation.parameters())
            self.activated = activation(self.x.to(dtype if learned else self.x.dtype, copy=True))

    def at(self, features: Any, edges: Any = slice(None)) -> Tensor:
        """[points, features, edges that leave a feature]."""
        x = self.x[:, features]
        coefficients = self.coefficients[:, features][:, :, edges].to(x.dtype)
        y = per_feature.evaluate(self.layer.spec, self.layer.grid[:, features], x, coefficients)
        if self.base is not None:
            activated = self.activated[:, features].unsqueeze(-1)
            y.addcmul_(activated, self.base[features][:, edges])
        return y
