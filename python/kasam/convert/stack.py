"""Turns a stack of KAN layers on any knots into `SplineLinear` layers, to a measured tolerance."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam.layers.base import BaseActivation
from kasam.layers.initialization import with_empty_weights
from kasam.layers.linear import SplineLinear
from kasam_ops import uneven
from kasam_ops.grid import whole_number

# How closely even knots agree, when they were rounded to float32.
_ROUNDING = 1e-5
_MOST_CELLS, _MOST_COEFFICIENTS = 2**16, 2**28


class Source(NamedTuple):
    """A foreign layer in float64, in our layout, with its scales folded in."""

    name: str
    knots: Tensor
    weight: Tensor
    base_weight: Tensor
    bias: Tensor | None = None
    edge_mask: Tensor | None = None

    @property
    def order(self) -> int:
        return self.knots.shape[1] - self.weight.shape[1] - 1

    def is_even(self, dtype: torch.dtype) -> bool:
        """Whether the knots differ from even ones by no more than rounding to `dtype`."""
        rounding = 4 * torch.finfo(dtype).eps * self.knots.abs().amax(1)
        allowed = torch.minimum(rounding, 10 * _ROUNDING * self.knots.diff().mean(1))
        return bool((uneven.unevenness(self.knots) <= allowed).all())


@torch.inference_mode(False)
@torch.no_grad()
def convert_stack(
    sources: list[Source],
    dtype: torch.dtype,
    base_activation: BaseActivation,
    tolerance: float,
    x: Tensor | None,
    max_grid_size: int | None,
) -> list[SplineLinear]:
    """Layers whose outputs, one after another, are within `tolerance` of the sources'."""
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be positive and finite, got {tolerance}")
    if base_activation is None:
        raise ValueError(
            "base_activation must be the one that the model was trained with, got None"
        )
    if max_grid_size is not None:
        whole_number("max_grid_size", max_grid_size, 1)
    for before, after in itertools.pairwise(sources):
        if before.weight.shape[2] != len(after.weight):
            raise ValueError(
                f"{before.name!r} has {before.weight.shape[2]} outputs, "
                f"but {after.name!r} has {len(after.weight)} inputs"
            )
    build = partial(_layer, dtype=dtype, base_activation=base_activation)
    layers = [build(each, *uneven.as_even(each.knots, each.weight)) for each in sources]
    even = [each.is_even(torch.float32 if tolerance >= _ROUNDING else dtype) for each in sources]
    if all(even) and tolerance >= _ROUNDING:
        return layers

    trial = _Trial(sources, layers[0].base_activation, dtype, x)
    # The layers' errors add up, and inputs that were not tried may fare somewhat worse.
    budget = tolerance / max(4, 2 * even.count(False))
    for index, source in enumerate(sources):
        inputs, num_basis, outputs = source.weight.shape
        most = max_grid_size or min(_MOST_CELLS, _MOST_COEFFICIENTS // max(1, inputs * outputs))
        cells = num_basis + source.order
        error = least = trial.error(index, layers[index : index + 1])
        while not even[index] and least > budget and cells < most:
            # At a knot that the grid misses, the error falls as the cell's width to the order.
            needed = 1.1 * (error / budget) ** (1 / max(1, source.order))
            cells = min(most, math.ceil(cells * min(4, max(1.25, needed))))
            finer = build(source, *uneven.to_uniform(source.knots, source.weight, cells, dtype))
            error = trial.error(index, [finer])
            if error < 0.9 * least or error <= budget:
                layers[index], least = finer, error
        _check(least, tolerance, repr(source.name or "grid"), layers[index : index + 1])
    _check(trial.error(0, layers), tolerance, "the network", layers)
    return layers


def _check(error: float, tolerance: float, what: str, layers: list[SplineLinear]) -> None:
    if not error <= tolerance:
        sizes = ", ".join(str(layer.grid_size) for layer in layers)
        raise ValueError(
            f"the knots of {what} could not be refitted within the tolerance of {tolerance:g}: "
            f"the error reached was {error:.3g}, with grid_size {sizes} in "
            f"{layers[0].spline_weight.dtype}. Raise `tolerance` or `max_grid_size`"
        )


def _layer(
    source: Source,
    bounds: Tensor,
    weight: Tensor,
    dtype: torch.dtype,
    base_activation: BaseActivation,
) -> SplineLinear:
    inputs, num_basis, outputs = weight.shape
    layer = with_empty_weights(
        SplineLinear,
        inputs,
        outputs,
        bias=source.bias is not None,
        grid_size=num_basis - source.order,
        grid_range=bounds,
        spline_order=source.order,
        base_activation=base_activation,
        dtype=dtype,
    )
    layer.spline_weight.copy_(weight)
    for parameter, values in ((layer.base_weight, source.base_weight), (layer.bias, source.bias)):
        if parameter is not None:
            assert values is not None
            parameter.copy_(values)
    layer.set_edge_mask(source.edge_mask)
    return layer


class _Trial:
    """Measures how far converted layers move the network's output.

    Knots follow the data that a layer was trained on, so each layer is tried on points drawn
    evenly from its own cells, as well as on what the layers before it pass on.
    """

    def __init__(
        self, sources: list[Source], activation: Any, dtype: torch.dtype, x: Tensor | None
    ) -> None:
        self.sources, self.activation, self.dtype = sources, activation, dtype
        largest = max(each.weight.numel() for each in sources)
        self.count = max(256, min(8192, 2**29 // max(1, largest)))
        generator = torch.Generator().manual_seed(0)
        features = len(sources[0].weight)
        if x is not None and (x.shape[-1:] != (features,) or not x.isfinite().all()):
            raise ValueError(f"x must be finite, with {features} features along its last axis")
        passed_on = torch.empty(0, features) if x is None else x.detach().cpu()
        self.inputs, self.outputs = [], []
        for source in sources:
            drawn = self._draw(source.knots, generator)
            rows = torch.cat([drawn, passed_on.reshape(-1, len(source.weight))])
            self.inputs.append(rows.to(dtype).double())
            passed_on = self._evaluate(source, self.inputs[-1])
            self.outputs.append(passed_on)

    def error(self, first: int, layers: list[SplineLinear]) -> float:
        """The largest error of the output, with `layers` in place of the sources from `first`."""
        x = self.inputs[first]
        for index in range(first, len(self.sources)):
            if index - first < len(layers):
                with torch.autocast("cpu", enabled=False):
                    y = layers[index - first](x.to(self.dtype)).double()
            else:
                y = self._evaluate(self.sources[index], x)
            errors = y - self.outputs[index]
            if index + 1 < len(self.sources):
                # The next layer's own points get errors too: it may be steepest there.
                x = self.inputs[index + 1] + torch.cat([errors[: self.count], errors])
        return float(errors.abs().max()) if errors.numel() else 0.0

    def _draw(self, knots: Tensor, generator: torch.Generator) -> Tensor:
        shape = (self.count, len(knots))
        cell = torch.randint(knots.shape[1] - 1, shape, generator=generator)
        along = torch.rand(shape, dtype=knots.dtype, generator=generator)
        along[::4] = _ROUNDING  # errors peak beside the knots
        return torch.lerp(knots.t().gather(0, cell), knots.t().gather(0, cell + 1), along)

    def _evaluate(self, source: Source, x: Tensor) -> Tensor:
        y = uneven.linear(x, source.knots, source.weight)
        return y + F.linear(self.activation(x.clone()), source.base_weight, source.bias)
