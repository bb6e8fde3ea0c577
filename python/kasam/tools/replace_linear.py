"""Swaps `nn.Linear` layers for spline layers that start out as the same function."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kasam.layers.initialization import with_empty_weights
from kasam.layers.linear import SplineLinear
from kasam.tools.layers import label, refuse_to_resize_under_ddp
from kasam_ops.grid import GridRange
from kasam_ops.torch_internals import share_call_hooks

Choice = str | Iterable[str] | Callable[[str, nn.Linear], bool] | None


@torch.inference_mode(False)
def replace_linear(
    module: nn.Module,
    names: Choice = None,
    *,
    grid_size: int = 5,
    grid_range: GridRange = (-1.0, 1.0),
    spline_order: int = 3,
    extrapolation: str = "fade",
    sparse: bool = False,
) -> nn.Module:
    """Replaces `nn.Linear` layers in place, and returns `module`, or its replacement if it is one.

    A new layer has splines of zero and an identity base activation, and takes over the old
    `weight` and `bias` parameters as `base_weight` and `bias`. The keywords are `SplineLinear`'s.

    Args:
        names: which layers: names or shell-style patterns, or a function of the name and the
            layer. None means every plain `nn.Linear`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    refuse_to_resize_under_ddp(module, "replace the layers of its `.module`, and wrap that again")
    places = dict(module.named_modules(remove_duplicate=False))
    encoders = [each for each in module.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    in_encoder = {child for each in encoders for child in each.children()}
    replacements: dict[nn.Module, SplineLinear] = {}
    for linear in dict.fromkeys(_chosen(places, names)):
        weight = linear.weight
        layer = with_empty_weights(
            EncoderSplineLinear if linear in in_encoder else SplineLinear,
            linear.in_features,
            linear.out_features,
            bias=False,
            grid_size=grid_size,
            grid_range=grid_range,
            spline_order=spline_order,
            extrapolation=extrapolation,
            base_activation=nn.Identity,
            sparse=sparse,
            device=weight.device,
            dtype=weight.dtype,
        )
        nn.init.zeros_(layer.spline_weight)
        layer.base_weight, layer.bias = weight, linear.bias
        share_call_hooks(linear, layer)
        replacements[linear] = layer.train(linear.training)

    # A layer that sits in several places stays shared.
    for name, old in places.items():
        if name and old in replacements:
            parent, _, attribute = name.rpartition(".")
            places[parent].register_module(attribute, replacements[old])
    return replacements.get(module, module)


class _NoWeight:
    """Stands where a transformer's fast paths look for `linear1.weight` and `linear2.weight`.

    They would run the matrix without the splines. The layer's and the encoder's both stand down
    for an argument that overrides `__torch_function__`, and then call the layer.
    """

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a SplineLinear has no single weight: call the layer, or use base_weight")


class EncoderSplineLinear(SplineLinear):
    """A `SplineLinear` in an `nn.TransformerEncoderLayer`."""

    weight = _NoWeight()

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_nested:
            return super().forward(x)
        # An encoder looks at its first layer alone before it packs padded sequences like this.
        sequences = x.unbind()
        y = super().forward(torch.cat(sequences))
        parts = y.split_with_sizes([len(each) for each in sequences])
        return torch.nested.as_nested_tensor(list(parts), layout=x.layout)


def _chosen(places: dict[str, nn.Module], names: Choice) -> list[nn.Linear]:
    obstacles = {
        name: _obstacle(each, places[name.rpartition(".")[0]])
        for name, each in places.items()
        if isinstance(each, nn.Linear)
    }
    plain: dict[str, Any] = {name: places[name] for name in obstacles if not obstacles[name]}
    if names is None or (callable(names) and not isinstance(names, nn.Module)):
        chosen = [each for name, each in plain.items() if names is None or names(name, each)]
    else:
        chosen = []
        for pattern in [names] if isinstance(names, str | nn.Module) else names:
            if not isinstance(pattern, str):
                raise TypeError(f"names must be names or patterns, got {type(pattern).__name__}")
            if obstacles.get(pattern):
                raise ValueError(f"{label(pattern)} cannot be replaced: {obstacles[pattern]}")
            found = [each for name, each in plain.items() if fnmatchcase(name, pattern)]
            if not found:
                raise ValueError(f"{pattern!r} matches none of the nn.Linear layers {list(plain)}")
            chosen += found
    if not chosen:
        raise ValueError(f"no nn.Linear layer was chosen; the module has {list(plain)}")
    return chosen


def _obstacle(linear: nn.Linear, parent: nn.Module) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if type(linear).forward is not nn.Linear.forward:
        return f"{type(linear).__name__} has a forward of its own"
    tensors = [each for each in (linear.weight, linear.bias) if each is not None]
    if not all(type(each) is nn.Parameter for each in tensors):
        return "its weight is lazy, parametrized or sharded"
    return None
