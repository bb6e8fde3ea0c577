"""The paper's figures, drawn from the results."""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from kasam.experiments.continual.methods import CONTROL
from kasam.experiments.continual.run import Rows
from kasam.experiments.continual.stratification import fit_sine
from kasam.experiments.continual.tasks import NOISE_MAE, pixels, target
from kasam.experiments.storage import replacing

_PANELS = ("task 1 target", "after task 1", "task 2 target", "after task 2", "absolute change")


def write_figures(folder: Path, results: dict[str, Rows], seed: int) -> None:
    figures = {"stratification": stratification(seed)}
    for experiment, rows in results.items():
        trained = {label: outcomes for label, outcomes in rows.items() if label != CONTROL}
        figures[f"losses-{experiment}"] = losses(experiment, trained)
        figures[f"forgetting-{experiment}"] = forgetting(experiment, trained)
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=100)


def losses(experiment: str, rows: Rows) -> Figure:
    """Each row's mean training and test error by epoch, in a band from best to worst trial."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    figure.suptitle(f"Experiment {experiment}: mean and range over the trials")
    grid = figure.subplots(2, 2, sharey=True)
    drawn = []
    for colour, (label, outcomes) in enumerate(rows.items()):
        for task, (train, test) in enumerate(grid):
            curves = [(each["task1"], each["task2"])[task] for each in outcomes]
            if curves in drawn:  # rows that share their model of task 1
                continue
            drawn.append(curves)
            for axes, epochs, errors in (
                (train, range(len(curves[0]["train"])), [curve["train"] for curve in curves]),
                (test, curves[0]["test_epochs"], [curve["test"] for curve in curves]),
            ):
                axes.plot(epochs, np.mean(errors, 0), color=f"C{colour}", label=label)
                band = np.min(errors, 0), np.max(errors, 0)
                axes.fill_between(epochs, *band, color=f"C{colour}", alpha=0.15, linewidth=0)
    for (task, column), axes in np.ndenumerate(grid):
        axes.axhline(NOISE_MAE, color="black", linestyle=":", label="noise")
        title = f"task {task + 1}, {('training', 'test')[column]}"
        axes.set(title=title, xlabel="epoch", ylabel=None if column else "MAE", yscale="log")
        axes.locator_params("x", integer=True)
    figure.legend(*grid[1, 1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def forgetting(experiment: str, rows: Rows) -> Figure:
    """Five panels for each row, from the first trial. Perfect memory changes the patch alone."""
    targets = [target(experiment, task, pixels()).flatten().numpy() for task in (1, 2)]
    side = math.isqrt(len(targets[0]))
    lo, hi = np.min(targets), np.max(targets)
    figure = Figure(figsize=(9, 1.6 * len(rows) + 1), layout="constrained")
    figure.suptitle(f"Experiment {experiment}")
    grid = figure.subplots(len(rows), len(_PANELS), squeeze=False)
    for line, (label, outcomes) in zip(grid, rows.items(), strict=True):
        old, new = np.array(outcomes[0]["pictures"])
        for axes, values in zip(line, (targets[0], old, targets[1], new), strict=False):
            axes.imshow(values.reshape(side, side), "viridis", vmin=lo, vmax=hi, origin="lower")
        change = np.abs(new - old).reshape(side, side)
        line[-1].imshow(change, "magma", vmin=0, vmax=2, origin="lower")
        line[0].set_ylabel(label.replace(": ", ":\n"))
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    for axes, title in zip(grid[0], _PANELS, strict=True):
        axes.set_title(title, fontsize="medium")
    figure.colorbar(
        grid[0, 0].images[0], ax=grid[-1, :-1], location="bottom", aspect=48, fraction=0.1
    )
    figure.colorbar(
        grid[0, -1].images[0], ax=grid[-1, -1], location="bottom", aspect=12, fraction=0.1
    )
    return figure


def stratification(seed: int) -> Figure:
    densities = (8, 32, 128, 1024)
    x, y, models = fit_sine(densities, seed)
    line = torch.linspace(0, 1, 4000).unsqueeze(1)
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    panels = figure.subplots(1, len(densities), sharey=True)
    for axes, density, model in zip(panels, densities, models, strict=True):
        axes.plot(line.numpy(), np.sin(2 * np.pi * line.numpy()), ":", color="grey")
        axes.plot(line.numpy(), model(line).detach().numpy(), linewidth=1)
        axes.plot(x.numpy(), y.numpy(), ".", color="black")
        axes.set(title=f"K = {density}", xlabel="x", xticks=[0, 0.5, 1])
    return figure
