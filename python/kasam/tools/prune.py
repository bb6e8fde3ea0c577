"""Zeroes weak edges, and removes the hidden units that this leaves dead."""

import itertools
import math
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.layers.linear import SplineLinear
from kasam.tools.curves import EdgeFunctions, edge_strengths
from kasam.tools.layers import changeable_layers, label, refuse_to_resize_under_ddp
from kasam.tools.optimizers import Optimizers, Resizing
from kasam.tools.ranks import Ranks


class Pruned(NamedTuple):
    """What `prune` did."""

    edges_before: int
    edges_after: int
    kept_units: dict[str, list[int]]  # for each layer that lost outputs, the ones that it kept


@torch.inference_mode(False)
@torch.no_grad()
def prune(
    module: nn.Module,
    threshold: float,
    x: Any = None,
    *args: Any,
    optimizer: Optimizers = None,
    remove_units: bool = True,
    sync: bool = True,
    **kwargs: Any,
) -> Pruned:
    """Zeroes the edges whose `edge_strengths` are below `threshold`, and keeps them at zero.

    Args:
        x: measure the edges on what `module(x, *args, **kwargs)` sends them, not on their ranges.
        optimizer: one optimiser or several, whose state shrinks with the weights.
        remove_units: between neighbouring `SplineLinear` layers of an `nn.Sequential`, remove the
            units that no edge leaves or no edge enters. That does not change the function.
        sync: given `x` in a process group, keep an edge that any rank finds strong enough.
    """
    if not 0 <= threshold <= math.inf:
        raise ValueError(f"threshold must be at least 0, got {threshold}")
    layers, resizing = changeable_layers(module), Resizing(optimizer)
    ranks = Ranks(module, sync and x is not None)
    with ranks.failing_together():
        strengths = edge_strengths(module, x, *args, **kwargs)
        for name, each in strengths.items():
            if each.isnan().any():
                raise ValueError(f"{label(name)} has NaN in its weights")
    masks = {
        layer: (ranks.reduce(strengths[name], "MAX") >= threshold) & _kept(layer)
        for name, layer in layers.items()
    }
    _share_masks(masks)
    before = sum(int(_kept(layer).sum()) for layer in masks)

    units = _Units(masks, _neighbours(module) if remove_units else [])
    if units.dead:
        remedy = "prune its `.module` and wrap that again, or pass remove_units=False"
        refuse_to_resize_under_ddp(module, remedy)
    units.remove(resizing)
    for layer, mask in masks.items():
        layer.set_edge_mask(None if mask.all() else mask)
    names = {layer: name for name, layer in layers.items()}
    kept = {names[layer]: index.tolist() for layer, index in units.outputs.items()}
    after = sum(int(mask.sum()) for mask in masks.values())
    return Pruned(before, after, kept)


def _kept(layer: SplineLayer) -> Tensor:
    if layer.edge_mask is not None:
        return layer.edge_mask
    return torch.ones_like(layer.spline_weight.select(layer.basis_axis, 0), dtype=torch.bool)


def _share_masks(masks: dict[SplineLayer, Tensor]) -> None:
    """Layers that share a weight keep every edge that one of them needs."""
    changed = True
    while changed:
        changed, first_users = False, dict[Tensor, SplineLayer]()
        for layer in masks:
            for weight in (layer.spline_weight, layer.base_weight):
                other = layer if weight is None else first_users.setdefault(weight, layer)
                if not torch.equal(masks[other], masks[layer]):
                    masks[layer] = masks[other] = masks[layer] | masks[other]
                    changed = True


def _neighbours(module: nn.Module) -> list[tuple[SplineLinear, SplineLinear]]:
    """Pairs of layers with nothing but the second reading the first, and no part used elsewhere."""
    stacks = [each for each in module.modules() if type(each).forward is nn.Sequential.forward]
    places = Counter(
        weight
        for parent in module.modules()
        for name, child in parent.named_modules(remove_duplicate=False)
        if name and "." not in name
        for weight in child.parameters(recurse=False)
    ) + Counter(module.parameters(recurse=False))

    def is_plain(layer: nn.Module) -> bool:
        if not isinstance(layer, SplineLinear) or type(layer).forward is not SplineLinear.forward:
            return False
        # A child's tensor of several values, such as PReLU's slopes, has one for each feature.
        inner = [each for child in layer.children() for each in child.state_dict().values()]
        shared = any(places[weight] > 1 for weight in layer.parameters(recurse=False))
        return not shared and all(each.numel() == 1 for each in inner)

    pairs = [pair for stack in stacks for pair in itertools.pairwise(stack)]  # type: ignore[var-annotated, arg-type]
    return [pair for pair in pairs if is_plain(pair[0]) and is_plain(pair[1])]


class _Units:
    """Finds the dead units between pairs of layers, and updates `masks` to match."""

    def __init__(
        self, masks: dict[SplineLayer, Tensor], pairs: list[tuple[SplineLinear, SplineLinear]]
    ) -> None:
        self.masks = masks
        self.biases = {
            layer: layer.bias.clone() for pair in pairs for layer in pair if layer.bias is not None
        }
        # Constants flow forwards and disuse backwards, so one sweep of each finds them all.
        for first, second in pairs:
            self._fold_constants(first, second)
        for first, second in reversed(pairs):
            masks[first] = masks[first] & masks[second].any(1)
        self.dead: list[tuple[SplineLinear, SplineLinear]] = []
        self.outputs: dict[SplineLayer, Tensor] = {}
        for first, second in pairs:
            alive = masks[second].any(1)
            if not alive.any():
                alive[:1] = True
            if not alive.all():
                self.dead.append((first, second))
                self.outputs[first] = alive.nonzero().squeeze(1)

    def _fold_constants(self, first: SplineLinear, second: SplineLinear) -> None:
        """A unit that no edge enters is a constant, whose effect the next bias can take over."""
        constant = ~self.masks[first].any(0)
        if not constant.any():
            return
        values = self.biases.get(first, first.spline_weight.new_zeros(first.out_features))
        effects = EdgeFunctions(second, values[None]).at(slice(None))[0]
        effects = effects * (self.masks[second] & constant.unsqueeze(1))
        if second in self.biases:
            self.biases[second] += effects.sum(0)
        else:
            constant &= (effects == 0).all(1)
        self.masks[second] = self.masks[second] & ~constant.unsqueeze(1)

    def remove(self, resizing: Resizing) -> None:
        for first, second in self.dead:
            index = self.outputs[first]
            along = [(first.spline_weight, 2), (first.base_weight, 0), (first.bias, 0)]
            along += [(second.spline_weight, 0), (second.base_weight, 1), (second.grid, 1)]
            for tensor, axis in along:
                if tensor is not None:
                    resizing.change(
                        tensor, axis, partial(torch.index_select, dim=axis, index=index)
                    )
            self.masks[first] = self.masks[first][:, index]
            self.masks[second] = self.masks[second][index]

        resizing.apply()
        for layer, bias in self.biases.items():
            assert layer.bias is not None
            layer.bias.copy_(bias[self.outputs.get(layer, slice(None))])
        for layer in itertools.chain(*self.dead):
            if layer.built_size is None:
                layer.built_size = layer.grid_layout.new_tensor(layer._built_size)
            layer._note_size(layer.grid)
