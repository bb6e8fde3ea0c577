"""A network as a diagram, with each edge's function drawn on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam.models.kasam import KASAM
from kasam.plot.canvas import Drawing, names, new_figure, strongest
from kasam.tools.curves import strengths
from kasam.tools.layers import label, spline_layers
from kasam.tools.probe import Probe
from kasam_ops.grid import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BOX_INCHES = 0.5
_BOX_HEIGHT = 0.26  # where the step from one row of units to the next is 1


def network(
    module: nn.Module,
    x: Any = None,
    *,
    feature_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    max_units: int = 8,
    max_edges: int = 16,
    ax: "Axes | None" = None,
) -> "Axes":
    """A stack of `SplineLinear` or `SAM` layers, inputs at the bottom. Stronger edges are darker.

    A wide layer shows its `max_units` strongest units and its `max_edges` strongest edges between
    them. Pruned edges are left out. Given `x`, edges are ranked on and drawn across the data.
    """
    max_units = whole_number("max_units", max_units, 1)
    max_edges = whole_number("max_edges", max_edges, 1)
    layers = _stack(module)
    inputs = {} if x is None else Probe(module, (x,), {}).inputs()
    weights = [strengths(layer, inputs.get(layer)).cpu() for layer in layers]
    widths = [len(weights[0]), *(each.shape[1] for each in weights)]
    labels = [[str(unit) for unit in range(width)] for width in widths]
    labels[0] = names(feature_names, widths[0], "feature_names", "x")
    labels[-1] = names(output_names, widths[-1], "output_names", "y")
    if isinstance(module, KASAM):
        labels[1][module.hidden_features :] = names(None, module.out_features, "", "g")
    units = _strongest_units(weights, max_units)

    shown, totals = [], []
    for row, (layer, values) in enumerate(zip(layers, weights, strict=True)):
        if layer.edge_mask is not None:
            values = torch.where(layer.edge_mask.cpu(), values, -1)
        totals.append(int((values >= 0).sum()))
        among = values[[unit for unit in units[row] if unit < len(values)]][:, units[row + 1]]
        best = [index for index in strongest(among, max_edges) if among.flatten()[index] >= 0]
        shown.append([divmod(index, among.shape[1]) for index in sorted(best)])
    slots = max(4, *map(len, shown), *map(len, units))
    ax = ax or new_figure(1.2 * _BOX_INCHES * slots + 1, 1.7 * len(layers) + 0.7).subplots()

    for row, (layer, edges) in enumerate(zip(layers, shown, strict=True)):
        drawing, peak = Drawing(layer, inputs.get(layer)), float(weights[row].max())
        starts, ends = _spread(len(units[row])), _spread(len(units[row + 1]))
        for centre, (start, end) in zip(_spread(len(edges)), edges, strict=True):
            feature, output = units[row][start], units[row + 1][end]
            shade = 0.15 + 0.85 * float(weights[row][feature, output]) / peak if peak > 0 else 0.15
            path = (starts[start], centre, ends[end])
            _draw_edge(ax, row, path, 0.42 / slots, drawing.edge(feature, output)[1], shade)
        # Without this, an edge that is not drawn would pass for a pruned one.
        _note_share(ax, row + 0.5, len(edges), totals[row], "\nedges")
    for row, row_units in enumerate(units):
        for place, unit in zip(_spread(len(row_units)), row_units, strict=True):
            box = {"boxstyle": "round,pad=0.3", "facecolor": "white", "edgecolor": "0.2"}
            ax.text(place, row, labels[row][unit], ha="center", va="center", size="small", bbox=box)
        _note_share(ax, row, len(row_units), widths[row])
    if isinstance(module, KASAM):
        _draw_direct_branch(ax, module, units)
    ax.set(xlim=(0, 1.08), ylim=(-0.12, len(layers) + 0.12))
    ax.set_axis_off()
    return ax


def _stack(module: nn.Module) -> list[SplineLayer]:
    """The spline layers, each of which must take the outputs of the one before."""
    layers: list[SplineLayer] = []
    outputs = None
    for name, layer in spline_layers(module).items():
        if not isinstance(layer, SplineLinear | SAM):
            raise ValueError(f"{label(name)} is a {type(layer).__name__}: use kasam.plot.edges")
        if outputs not in (None, layer.in_features) and not isinstance(module, KASAM):
            raise ValueError(
                f"{label(name)} has {layer.in_features} inputs, but the layer before it has "
                f"{outputs} outputs: the diagram is of a stack, so use kasam.plot.edges"
            )
        layers.append(layer)
        outputs = layer.out_features
    return layers


def _strongest_units(weights: list[Tensor], count: int) -> list[list[int]]:
    """Each row's units with the strongest edges on both sides, from the outputs down."""
    units = [sorted(strongest(weights[-1].sum(0), count))]
    for row in reversed(range(len(weights))):
        scores = weights[row][:, units[0]].sum(1)
        if row:
            # KASAM's direct branch leaves the first layer, and enters no other.
            entering = weights[row - 1].sum(0)
            direct = torch.full((len(entering) - len(scores),), torch.inf)
            scores = torch.cat([scores * entering[: len(scores)], direct])
        units.insert(0, sorted(strongest(scores, count)))
    return units


def _note_share(ax: "Axes", height: float, shown: int, total: int, what: str = "") -> None:
    if shown < total:
        ax.text(1.02, height, f"{shown} of {total:,}{what}", va="center", size="small", color="0.4")


def _spread(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / max(1, count)


def _draw_edge(
    ax: "Axes",
    row: int,
    path: tuple[float, float, float],
    half_width: float,
    heights: np.ndarray,
    shade: float,
) -> None:
    start, centre, end = path
    bottom, top = row + (1 - _BOX_HEIGHT) / 2, row + (1 + _BOX_HEIGHT) / 2
    left, right = centre - half_width, centre + half_width
    links = [start, centre, np.nan, centre, end], [row, bottom, np.nan, top, row + 1]
    ax.plot(*links, color="black", alpha=shade, linewidth=0.6 + shade)
    ax.fill_between([left, right], bottom, top, facecolor="white", edgecolor="black", alpha=shade)
    span = np.ptp(heights)
    unit = (heights - heights.min()) / span if span > 0 else np.full_like(heights, 0.5)
    across = centre + 0.85 * half_width * np.linspace(-1, 1, len(heights))
    ax.plot(across, bottom + _BOX_HEIGHT * (0.1 + 0.8 * unit), color="tab:blue", alpha=shade)


def _draw_direct_branch(ax: "Axes", model: KASAM, units: list[list[int]]) -> None:
    """Dashes from each unit of the direct branch to the output that it is added to."""
    ends = dict(zip(units[2], _spread(len(units[2])), strict=True))
    for place, unit in zip(_spread(len(units[1])), units[1], strict=True):
        if (end := ends.get(unit - model.hidden_features)) is not None:
            ax.plot([place, 1.01, 1.01, end], [1, 1.3, 1.7, 2], "--", color="0.3", linewidth=1)
