"""Finds a module's spline layers, and views every kind of layer alike."""

import torch
from torch import Tensor, nn

from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam_ops import per_feature
from kasam_ops.torch_internals import are_plain


def spline_layers(module: nn.Module, optional: bool = False) -> dict[str, SplineLayer]:
    """The spline layers by name, each once. A module that is itself a layer has the name ""."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    layers = {name: each for name, each in module.named_modules() if isinstance(each, SplineLayer)}
    if not layers and not optional:
        raise ValueError(f"{type(module).__name__} has no spline layer")
    return layers


def label(name: str) -> str:
    """A layer's name, for a message."""
    return f"layer {name!r}" if name else "the layer"


def changeable_layers(module: nn.Module) -> dict[str, SplineLayer]:
    """`spline_layers`, after refusing weights that cannot be rewritten."""
    layers = spline_layers(module)
    for name, layer in layers.items():
        own = set(layer.parameters(recurse=False))
        for weight in (layer.spline_weight, layer.base_weight, getattr(layer, "bias", None)):
            if weight is not None and weight not in own:
                raise ValueError(f"{label(name)} has a parametrized weight: remove that first")
            if weight is not None and (weight.is_meta or not are_plain((weight,))):
                raise ValueError(f"{label(name)} is sharded or on the meta device")
    return layers


def tied_layers(module: nn.Module) -> dict[str, list[SplineLayer]]:
    """Changeable layers, with those that share a spline weight together under the first's name."""
    groups: dict[str, list[SplineLayer]] = {}
    first_names: dict[int, str] = {}
    for name, layer in changeable_layers(module).items():
        first = first_names.setdefault(id(layer.spline_weight), name)
        groups.setdefault(first, []).append(layer)
        if not torch.equal(groups[first][0].grid_layout, layer.grid_layout):
            raise ValueError(f"layers {first!r} and {name!r} share a weight but not a kind of grid")
    return groups


def refuse_to_resize_under_ddp(module: nn.Module, remedy: str) -> None:
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in module.modules()):
        raise ValueError(f"DistributedDataParallel fixes its parameters and their sizes: {remedy}")


def input_rows(layer: SplineLayer, x: object) -> Tensor | None:
    """A layer's input as [N, features]; None if the layer is going to refuse it."""
    axis = layer.dim if isinstance(layer, SplineActivation) else -1 - len(layer.spec.stride)
    features = layer.grid.shape[1]
    if isinstance(x, Tensor) and x.is_nested:
        x = torch.cat(x.unbind())
    if not isinstance(x, Tensor) or not x.is_floating_point() or not -x.dim() <= axis < x.dim():
        return None
    if x.shape[axis] != features:
        return None
    return x.detach().movedim(axis, -1).reshape(x.numel() // max(1, features), features)


def coefficients_by_feature(layer: SplineLayer) -> Tensor:
    """The spline weight as [K, features, edges that leave a feature]."""
    weight = layer.spline_weight.detach()
    if isinstance(layer, SplineActivation):
        return weight.t().unsqueeze(-1)
    return per_feature.from_weight(weight, layer.spec.groups)


def base_by_feature(layer: SplineLayer) -> Tensor | None:
    """The base weight as [features, edges that leave a feature]."""
    if layer.base_weight is None:
        return None
    return edges_by_feature(layer, layer.base_weight.detach().movedim(0, -1))


def edges_by_feature(layer: SplineLayer, edges: Tensor) -> Tensor:
    """One value for each edge, from the shape of `edge_mask` to [features, edges that leave it]."""
    if isinstance(layer, SplineActivation):
        return edges.unsqueeze(-1)
    return per_feature.from_weight(edges.unsqueeze(-2), layer.spec.groups)[0]


def as_weight(layer: SplineLayer, coefficients: Tensor) -> Tensor:
    """The inverse of `coefficients_by_feature`, for any K."""
    if isinstance(layer, SplineActivation):
        return coefficients.squeeze(-1).t()
    return per_feature.to_weight(coefficients, layer.spline_weight.shape, layer.spec.groups)
