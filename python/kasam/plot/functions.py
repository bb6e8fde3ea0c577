"""Plots of bases, edge functions and shape functions."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from kasam.layers.activation import SplineActivation
from kasam.layers.base import SplineLayer
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam.plot.canvas import Drawing, array, names, new_figure, panels, strongest
from kasam.tools.curves import EdgeFunctions, points_for_a_mean, strengths
from kasam.tools.layers import edges_by_feature, spline_layers
from kasam.tools.probe import Probe
from kasam_ops import per_feature
from kasam_ops.grid import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CATEGORIES = 8


def bases(
    module: nn.Module, feature: int = 0, *, max_bases: int = 64, ax: "Axes | None" = None
) -> "Axes":
    """The bases of one input feature of a module's first spline layer, with its range shaded.

    Each of several densities has a row of its own. Of a density with more than `max_bases`
    bases, that many are drawn, evenly spread.
    """
    layer = next(iter(spline_layers(module).values()))
    feature = whole_number("feature", feature, 0, layer.grid.shape[1] - 1)
    max_bases = whole_number("max_bases", max_bases, 1)
    ax = ax or new_figure(6.4, 1.6 + 0.8 * len(layer.spec.densities)).subplots()
    spec, bounds = layer.spec, layer.grid[:, [feature]].cpu().double()
    lo, hi = bounds.flatten().tolist()
    levels = spec.levels(sum(spec.densities))
    tail = spec.order / min(level.cells for level in levels) if spec.extrapolation == "fade" else 0
    beyond = (hi - lo) * max(tail, 0.1)
    for row, level in enumerate(levels):
        shown = np.linspace(0, level.num_basis - 1, min(level.num_basis, max_bases)).round()
        alone, width = spec._replace(densities=(level.num_basis,)), (hi - lo) / level.cells
        for index in shown.astype(int).tolist():
            # Each basis gets points of its own, or a narrow one would fall between them.
            own = lo + width * (index + np.linspace(-spec.order, 1, 16 * spec.order + 17))
            x = np.union1d(np.linspace(lo - beyond, hi + beyond, 400), own)
            x = x[(x >= lo - beyond) & (x <= hi + beyond)]
            coefficients = bounds.new_zeros(level.num_basis, 1, 1)
            coefficients[index] = 1
            y = per_feature.evaluate(alone, bounds, torch.from_numpy(x)[:, None], coefficients)
            ax.plot(x, row + array(y.flatten()), linewidth=1.2)
    ax.axvspan(lo, hi, color="0.93", zorder=0)
    if len(levels) > 1:
        ax.set_yticks(range(len(levels)), [f"K = {level.num_basis}" for level in levels])
    total = sum(spec.densities)
    count = f"{len(ax.lines)} of {total}" if max(spec.densities) > max_bases else total
    ax.set(xlabel=f"x{feature}", title=f"{count} bases of order {spec.order}, {spec.extrapolation}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def edges(
    module: nn.Module, x: Any = None, *, max_edges: int = 16, figure: "Figure | None" = None
) -> "Figure":
    """The strongest edge functions of a layer or a whole module, a panel each, strongest first.

    Given `x`, edges are ranked on what `module(x)` sends them, and drawn across that, with any
    part outside the range shaded. Pruned edges are left out.
    """
    max_edges = whole_number("max_edges", max_edges, 1)
    layers = spline_layers(module)
    inputs = {} if x is None else Probe(module, (x,), {}).inputs()
    found, total = [], 0
    for name, layer in layers.items():
        values = strengths(layer, inputs.get(layer))
        count = values.numel()
        if layer.edge_mask is not None:
            values = torch.where(edges_by_feature(layer, layer.edge_mask), values, -1)
            count = int(layer.edge_mask.sum())
        total += count
        for index in strongest(values, min(count, max_edges)):
            found.append((float(values.flatten()[index]), name, *divmod(index, values.shape[1])))
    found = sorted(found, key=lambda each: -each[0])[:max_edges]
    used = {name: layers[name] for _, name, _, _ in found}
    drawings = {name: Drawing(layer, inputs.get(layer)) for name, layer in used.items()}

    figure, axes = panels(len(found), figure)
    for ax, (_, name, feature, edge) in zip(axes, found, strict=True):
        ax.plot(*drawings[name].edge(feature, edge))
        _shade_outside(ax, layers[name], feature)
        title = _edge_name(layers[name], feature, edge)
        ax.set_title(f"layer {name}: {title}" if len(layers) > 1 else title, fontsize="medium")
    if len(found) < total:
        figure.suptitle(f"The {len(found)} strongest of {total:,} edges")
    return figure


def shape_functions(
    sam: nn.Module,
    x: Any = None,
    *,
    feature_names: Sequence[str] | None = None,
    output: int = 0,
    max_features: int = 12,
    figure: "Figure | None" = None,
) -> "Figure":
    """What each feature adds to one output of a `SAM` or a `SplineLinear`, strongest first.

    A constant can move from one feature's function to another's, so each is centred: on its mean
    over `x` if that is given, whose histogram is then drawn behind it, or else over the range.
    """
    layer, *others = spline_layers(sam).values()
    if others or not isinstance(layer, SAM | SplineLinear):
        raise ValueError(
            "shape functions are those of one SAM or SplineLinear: pass that layer, "
            "or use kasam.plot.edges"
        )
    output = whole_number("output", output, 0, layer.out_features - 1)
    max_features = whole_number("max_features", max_features, 1)
    labels = names(feature_names, layer.in_features, "feature_names", "x")
    rows = None
    if x is not None:
        x = x if isinstance(x, Tensor) else torch.tensor(np.asarray(x))
        x = x.to(layer.spline_weight) if x.is_floating_point() or sam is layer else x
        rows = Probe(sam, (x,), {}).inputs().get(layer)
    functions = EdgeFunctions(layer, points_for_a_mean(layer, rows))
    values = functions.at(slice(None), [output]).squeeze(-1)
    centres, spreads = array(values.mean(0)), values.std(0, correction=0)
    shown, drawing = strongest(spreads, max_features), Drawing(layer, rows)

    figure, axes = panels(len(shown), figure, sharey=True)
    for ax, feature in zip(axes, shown, strict=True):
        places, heights = drawing.edge(feature, output)
        ax.plot(places, heights - centres[feature])
        ax.set_xlabel(labels[feature])
        if rows is not None:
            if len(seen := array(rows[:, feature].unique())) <= _MOST_CATEGORIES:
                # No data lies between a few distinct values, so the curve means little there.
                ax.lines[0].set_linestyle(":")
                ax.scatter(seen, np.interp(seen, places, heights) - centres[feature], s=20)
            counts, bins = np.histogram(array(rows[:, feature]), bins=30)
            bars = np.append(counts, 0) * (0.3 / counts.max())
            ax.fill_between(
                bins, bars, step="post", color="0.8", lw=0, transform=ax.get_xaxis_transform()
            )
            _shade_outside(ax, layer, feature)
    figure.supylabel(f"effect on y{output}", fontsize="medium")
    if len(shown) < layer.in_features:
        figure.suptitle(f"The {len(shown)} strongest of {layer.in_features:,} features")
    return figure


def _shade_outside(ax: "Axes", layer: SplineLayer, feature: int) -> None:
    lo, hi = layer.grid[:, feature].tolist()
    left, right = np.asarray(ax.lines[0].get_xdata())[[0, -1]]
    slack = 1e-4 * (right - left)
    for start, end in ((left, min(lo, right)), (max(hi, left), right)):
        if end - start > slack:
            ax.axvspan(start, end, color="tab:red", alpha=0.08, linewidth=0)


def _edge_name(layer: SplineLayer, feature: int, edge: int) -> str:
    if isinstance(layer, SplineActivation):
        return f"feature {feature}"
    inputs, *kernel, _, outputs = layer.spline_weight.shape
    each = outputs // layer.spec.groups
    tap, output = divmod(edge, each)
    name = f"{feature} → {feature // inputs * each + output}"
    if math.prod(kernel) == 1:
        return name
    return f"{name}, tap {tuple(int(step) for step in np.unravel_index(tap, kernel))}"
