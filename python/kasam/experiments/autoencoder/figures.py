"""The paper's two figures."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kasam.experiments.autoencoder.cells import Cell
from kasam.experiments.storage import replacing

Pictures = Mapping[Cell, Mapping[str, Tensor]]


def write_figures(folder: Path, pictures: Pictures) -> None:
    figures = {"reconstruction": reconstruction(pictures), "interpolation": interpolation(pictures)}
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=100)


def reconstruction(pictures: Pictures) -> Figure:
    figure = Figure(figsize=(8, 2 * len(pictures)), layout="constrained")
    rows = figure.subplots(len(pictures), 2, squeeze=False)
    for (left, right), (cell, grids) in zip(rows, pictures.items(), strict=True):
        _show(left, grids["originals"], cell.dataset)
        _show(right, grids["reconstructions"], f"reconstructed by {_describe(cell)}")
    return figure


def interpolation(pictures: Pictures) -> Figure:
    figure = Figure(figsize=(6, 3.3 * len(pictures) + 0.3), layout="constrained")
    figure.supxlabel("originals at both ends, and decoded codes between them", fontsize="medium")
    rows = figure.subplots(len(pictures), squeeze=False)
    for (axes,), (cell, grids) in zip(rows, pictures.items(), strict=True):
        _show(axes, grids["interpolation"], f"{cell.dataset}, {_describe(cell)}")
    return figure


def _describe(cell: Cell) -> str:
    return f"{cell.encoder} + {cell.decoder}, {cell.latent} dimensions"


def _show(axes: Axes, grid: Tensor, title: str) -> None:
    mosaic = grid.transpose(1, 2).flatten(0, 1).flatten(1)
    axes.imshow(mosaic.numpy(), "gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_title(title, fontsize="medium")
    axes.set_axis_off()
