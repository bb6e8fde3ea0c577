"""Trains many small models of one shape in the kernel calls of one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.sam import SAM
from kasam_ops import contraction


def stack(members: Sequence[nn.Module]) -> nn.Module:
    """One model that maps x [members, rows, features] to each member's output for its own rows.

    The members' parameters become views of its own, so training it trains them. They must all
    be in `SAM` and `nn.Linear` layers. Unlike `vmap`, this adds next to nothing to a step.
    """
    first = members[0]
    if isinstance(first, SAM):
        return _StackedSAM(members)
    if isinstance(first, nn.Linear):
        return _StackedLinear(members)
    if list(first.parameters(recurse=False)):
        raise TypeError(f"cannot stack the parameters of {type(first).__name__}")
    stacked = copy.deepcopy(first)
    for name, _ in first.named_children():
        stacked.add_module(name, stack([member.get_submodule(name) for member in members]))
    return stacked


def _share(parameters: Sequence[Tensor], axis: int) -> nn.Parameter:
    """Joins the parameters along `axis`, and points each at its part."""
    joined = torch.cat([parameter.detach() for parameter in parameters], axis)
    for parameter, part in zip(parameters, joined.chunk(len(parameters), axis), strict=True):
        parameter.data = part
    return nn.Parameter(joined, parameters[0].requires_grad)


class _StackedSAM(nn.Module):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.spec = layers[0].spec._replace(groups=len(layers))
        self.grid = torch.cat([layer.grid for layer in layers], 1)
        self.weight = _share([layer.spline_weight for layer in layers], -1)

    def forward(self, x: Tensor) -> Tensor:
        y = contraction.linear(self.spec, self.grid, x.transpose(0, 1).flatten(1), self.weight)
        return y.view(len(y), len(x), -1).transpose(0, 1)


class _StackedLinear(nn.Module):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.weight = _share([layer.weight for layer in layers], 0)
        self.bias = None if layers[0].bias is None else _share([each.bias for each in layers], 0)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(len(x), -1, x.shape[-1])
        # Rows are the fastest axis, which suits BLAS when a layer has few inputs or outputs.
        if self.bias is None:
            return torch.bmm(weight, x.mT).mT
        return torch.baddbmm(self.bias.view(len(x), -1, 1), weight, x.mT).mT
