"""Trains the cells that a folder does not hold yet."""

import dataclasses
import functools
import pickle
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from kasam import data
from kasam.bench import to_dense
from kasam.experiments.autoencoder import evaluation
from kasam.experiments.autoencoder.cells import Cell, Settings
from kasam.experiments.autoencoder.processes import Processes
from kasam.experiments.autoencoder.training import Trainer
from kasam.experiments.storage import ResultStore, replacing
from kasam.models.kara import KARA

Splits = tuple[data.Split, data.Split]
"""What a model trains on, and what it is scored on."""


def load_splits(dataset: str, source: Path | None, settings: Settings) -> Splits:
    """For validation, the last sixth of the training images takes the test set's place."""
    train, held_out = data.load(dataset, source)
    if settings.validation:
        cut = len(train.labels) * 5 // 6
        train, held_out = _rows(train, slice(cut)), _rows(train, slice(cut, None))
    return _rows(train, slice(settings.images)), _rows(held_out, slice(settings.images))


def _rows(split: data.Split, rows: slice) -> data.Split:
    return data.Split(split.images[rows], split.labels[rows])


class Folder:
    """A run's files: each cell's checkpoint while it trains, and then its model and scores."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self.settings = path, settings
        self.store = ResultStore(path / "cells", dataclasses.asdict(settings))

    def load_data(self, sources: Mapping[str, Path | None]) -> dict[str, Splits]:
        """Reads the data sets, and refuses any but those that the folder's results came from."""
        loaded = {name: load_splits(name, path, self.settings) for name, path in sources.items()}
        known = self.store["data"] if "data" in self.store else {}  # noqa: SIM401
        for name, splits in loaded.items():
            checksum = [zlib.crc32(each.numpy().data) for split in splits for each in split]
            source = sources[name] or data.download_folder()
            if twins := [other for other in known if other != name and known[other] == checksum]:
                raise ValueError(f"{source} was given for {name}, but has {twins[0]}'s images")
            if known.setdefault(name, checksum) != checksum:
                raise ValueError(
                    f"{self.path} holds a run on other {name} images than those in {source}; "
                    "choose another folder, or delete this one"
                )
        self.store["data"] = known
        return loaded

    def results(self) -> dict[Cell, dict[str, Any]]:
        """Every finished cell's record."""
        paths = (
            path for name in data.DATASETS for path in self.store.folder.glob(f"{name}-*.json")
        )
        records = (self.store[path.stem] for path in sorted(paths))
        return {Cell(**record["cell"]): record for record in records}

    def save(self, cell: Cell, kind: str, value: Any) -> None:
        with replacing(self._path(cell, kind)) as file:
            torch.save(value, file)

    def load(self, cell: Cell, kind: str) -> Any:
        path = self._path(cell, kind)
        with path.open("rb") as file:
            try:
                return torch.load(file, "cpu", weights_only=True)
            except (RuntimeError, OSError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
                raise self.damaged(cell, kind) from None

    def damaged(self, cell: Cell, kind: str) -> ValueError:
        files = self.store.folder / f"{cell.name}.*"
        return ValueError(f"{self._path(cell, kind)} is damaged; delete {files} to train it again")

    def checkpoint(self, cell: Cell) -> dict[str, Any] | None:
        for leftover in self.store.folder.glob(f".{cell.name}.*.partial"):  # from a killed run
            leftover.unlink()
        return self.load(cell, "checkpoint") if self._path(cell, "checkpoint").exists() else None

    def finish(self, cell: Cell, trainer: Trainer, splits: Splits) -> None:
        model, device = trainer.model, trainer.processes.device
        scores = evaluation.scores(model, *splits, device)
        self.save(cell, "pictures", evaluation.pictures(model, splits[1], device))
        self.save(cell, "model", model.cpu().state_dict())
        # The record goes last, since it marks the cell as finished.
        self.store[cell.name] = {"cell": cell._asdict(), **scores, "epochs": trainer.history}
        self._path(cell, "checkpoint").unlink()

    def _path(self, cell: Cell, kind: str) -> Path:
        return self.store.folder / f"{cell.name}.{kind}.pt"


def train_cells(
    path: Path,
    settings: Settings,
    cells: Sequence[Cell],
    sources: Mapping[str, Path | None],
    processes: Processes,
) -> tuple[Folder, dict[str, Splits]]:
    """Only the first process reads and writes files."""
    folder = processes.from_first(lambda: Folder(path, settings))
    splits = processes.from_first(lambda: folder.load_data(sources))
    finished = processes.from_first(folder.results)
    for number, cell in enumerate(cells, 1):
        if cell not in finished:
            _train(folder, cell, splits[cell.dataset], processes, f"{number}/{len(cells)}")
    return folder, splits


def _new_model(cell: Cell, splits: Splits, settings: Settings) -> KARA:
    torch.manual_seed(settings.seed)
    return cell.build((1, *splits[0].images.shape[1:]), settings)


def _train(folder: Folder, cell: Cell, splits: Splits, processes: Processes, place: str) -> None:
    settings, first = folder.settings, processes.rank == 0
    model = _new_model(cell, splits, settings)
    trainer = Trainer(model, splits[0].images, cell.sparsity, settings, processes)
    if state := processes.from_first(functools.partial(folder.checkpoint, cell)):
        try:
            trainer.load_state_dict(state)
        except (RuntimeError, KeyError):
            raise folder.damaged(cell, "checkpoint") from None
    total, done = settings.epochs * trainer.steps, len(trainer.history) * trainer.steps
    title = f"{place} {cell.name}"
    with tqdm(desc=title, total=total, initial=done, unit="step", disable=not first) as bar:
        while len(trainer.history) < settings.epochs:
            trainer.epoch(bar.update)
            if first:
                folder.save(cell, "checkpoint", trainer.state_dict())
            bar.set_postfix(epoch=len(trainer.history), objective=trainer.history[-1]["objective"])
    processes.from_first(functools.partial(folder.finish, cell, trainer, splits))


def time_epochs(
    cell: Cell, splits: Splits, settings: Settings, device: torch.device, compiled: bool
) -> dict[str, float]:
    """The seconds of one epoch in one process, on the fused kernels and on the dense basis."""
    fused = _new_model(cell, splits, settings)
    dense = to_dense(fused)
    if compiled:
        dense.compile(dynamic=False)
    seconds = {}
    for name, model in (("kasam", fused), ("dense", dense)):
        trainer = Trainer(model, splits[0].images, cell.sparsity, settings, Processes(device))
        with tqdm(desc=f"timing {name}", total=trainer.steps, unit="step", leave=False) as bar:
            for batch in {len(each): each for each in trainer.batches()}.values():
                trainer.step(batch).item()  # warms up, or compiles, for each size of batch
            trainer.epoch(bar.update)
        seconds[name] = trainer.history[0]["seconds"]
    return seconds
