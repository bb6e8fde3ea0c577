"""Denser grids, with the same functions on them."""

from functools import partial

import torch
from torch import nn

from kasam.layers.resizing import resize
from kasam.tools.layers import label, refuse_to_resize_under_ddp, tied_layers
from kasam.tools.optimizers import Optimizers, Resizing
from kasam_ops.grid import whole_number
from kasam_ops.subdivision import Subdivision


@torch.inference_mode(False)
@torch.no_grad()
def refine(module: nn.Module, factor: int = 2, optimizer: Optimizers = None) -> None:
    """Splits every cell of every spline layer into `factor` cells, and keeps the function.

    Under "fade" the range also widens, to hold the tails of the old splines.

    Args:
        optimizer: one optimiser or several, whose state is subdivided as the weights are. Any
            other starts its state for these weights anew.
    """
    factor = whole_number("factor", factor, 1)
    resizing, groups = Resizing(optimizer), tied_layers(module)
    if factor == 1:
        return
    refuse_to_resize_under_ddp(module, "refine its `.module`, and wrap that again")
    grids = []
    for name, layers in groups.items():
        weight, axis = layers[0].spline_weight, layers[0].basis_axis
        subdivision = Subdivision(layers[0].spec, factor)
        try:
            densities = subdivision.densities()
        except ValueError as error:
            raise ValueError(f"{label(name)}: {error}") from None
        resizing.change(weight, axis, partial(subdivision.coefficients, axis=axis))
        grids += [(layer, densities, subdivision.bounds(layer.grid)) for layer in layers]

    resizing.apply()
    for layer, densities, bounds in grids:
        # New memory, as the weight has, so that a state dict taken earlier stays whole.
        resize(layer.grid, bounds)
        resize(layer.grid_layout, layer.grid_layout.clone())
        layer._set_densities(densities)
