"""What the pictures share: matplotlib, loaded late, and single edges as arrays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kasam.layers.base import SplineLayer
from kasam.tools.curves import EdgeFunctions, across_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANEL_INCHES = (2.3, 1.8)


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("kasam.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def panels(count: int, figure: "Figure | None", **options: Any) -> tuple["Figure", list["Axes"]]:
    """`count` axes in rows of up to four, or in a square for many."""
    columns = max(min(count, 4), math.ceil(math.sqrt(count)), 1)
    rows = max(1, math.ceil(count / columns))
    if figure is None:
        figure = new_figure(PANEL_INCHES[0] * max(columns, 1.5), PANEL_INCHES[1] * rows + 0.4)
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize="small")
    for ax in axes[count:]:
        ax.remove()
    return figure, axes[:count]


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def names(given: Sequence[str] | None, count: int, argument: str, stem: str) -> list[str]:
    """The user's names, checked, or numbered ones."""
    if given is None:
        return [f"{stem}{index}" for index in range(count)]
    if len(given) != count:
        raise ValueError(f"{argument} must have {count} names, got {len(given)}")
    return [str(each) for each in given]


def strongest(values: Tensor, count: int) -> list[int]:
    """The indices of the `count` largest values, largest first, and ties in their order."""
    return values.flatten().argsort(descending=True, stable=True)[:count].tolist()


class Drawing:
    """A layer's edges across their ranges, or across the data that reaches them."""

    def __init__(self, layer: SplineLayer, rows: Tensor | None) -> None:
        count = min(2000, max(200, 4 * max(layer.spec.densities)))
        x = across_range(layer, count)
        if rows is not None:
            lo, hi = rows.amin(0).to(x), rows.amax(0).to(x)
            # A constant feature is drawn across its range, and out to its value.
            constant = lo == hi
            lo = torch.where(constant, lo.minimum(x[0]), lo)
            hi = torch.where(constant, hi.maximum(x[-1]), hi)
            x = torch.lerp(lo, hi, torch.linspace(0, 1, count).to(x).unsqueeze(1))
        self._edges = EdgeFunctions(layer, x)

    def edge(self, feature: int, edge: int) -> tuple[np.ndarray, np.ndarray]:
        y = self._edges.at([feature], [edge])
        return array(self._edges.x[:, feature]), array(y.flatten())
