"""Files that an interruption cannot leave half-written, and results that outlive one."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=indent).encode() + b"\n")


class ResultStore:
    """A folder with one JSON file for each finished piece of work.

    It remembers the `settings` that made its results, and refuses to resume under others.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        if "settings" not in self:
            self["settings"] = settings
        saved, wanted = self["settings"], json.loads(json.dumps(settings))
        if changed := [name for name in {**saved, **wanted} if saved.get(name) != wanted.get(name)]:
            details = ", ".join(
                f"{name} {saved.get(name)}, not {wanted.get(name)}" for name in changed
            )
            raise ValueError(
                f"{folder} holds a run with other settings ({details}); "
                "choose another folder, or delete this one"
            )

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> Any:
        path = self._path(name)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}); delete it to make it again") from None

    def __setitem__(self, name: str, value: Any) -> None:
        write_json(self._path(name), value)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"
