"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The values are torchvision's names, for both its classes and their folders.
DATASETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
CLASSES = 10

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"
_FILES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


class Split(NamedTuple):
    images: Tensor  # uint8, [N, height, width]
    labels: Tensor  # int64, [N]


def load(name: str = "mnist", folder: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """The training and test splits of "mnist" or "fashion-mnist".

    `folder` holds the four IDX files, packed or not, or is a torchvision root. Without one they
    are downloaded through torchvision, once, to `download_folder()`.
    """
    if name not in DATASETS:
        raise ValueError(f"the data set must be one of {tuple(DATASETS)}, got {name!r}")
    if folder is None:
        paths = _download(DATASETS[name])
    else:
        paths = _find_files(Path(folder).expanduser(), DATASETS[name])
    train, test = _read_split(*paths[:2]), _read_split(*paths[2:])
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"{paths[0]} has images of {tuple(train.images.shape[1:])}, "
            f"but {paths[2]} of {tuple(test.images.shape[1:])}"
        )
    return train, test


def download_folder() -> Path:
    """kasam's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kasam"


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """The uint8 array in an IDX file. Its first bytes, not its name, say whether it is packed."""
    content = Path(path).read_bytes()
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if not _UNSIGNED_BYTES.startswith(content[:3]):
        raise ValueError(f"{path} is not an IDX file of bytes: it starts with {content[:16]!r}")
    if len(content) < 4 or len(content) < (start := 4 + 4 * content[3]):
        raise ValueError(f"{path} is truncated: its {len(content)} bytes end inside the header")
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    expected, found = math.prod(shape), len(content) - start
    if found != expected:
        raise ValueError(
            f"{path} is {'truncated' if found < expected else 'too long'}: "
            f"shape {shape} takes {expected} bytes, and it has {found}"
        )
    return torch.from_numpy(np.frombuffer(content, np.uint8)[start:].reshape(shape).copy())


def _read_split(images_path: Path, labels_path: Path) -> Split:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.dim() != 3 or images.numel() == 0:
        raise ValueError(f"{images_path} should hold images, but has shape {tuple(images.shape)}")
    if labels.shape != images.shape[:1]:
        raise ValueError(
            f"{labels_path} should hold a label for each of the {len(images)} images in "
            f"{images_path.name}, but has shape {tuple(labels.shape)}"
        )
    if (largest := int(labels.max())) >= CLASSES:
        raise ValueError(f"{labels_path} should hold labels below {CLASSES}, but has {largest}")
    return Split(images, labels.long())


def _find_files(root: Path, dataset: str) -> list[Path]:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    # Both data sets use the same file names, so the files must all come from one folder.
    for folder in (root / dataset / "raw", root / dataset, root / "raw", root):
        found = {name: path for name in _FILES if (path := _find_file(folder, name))}
        if found:
            break
    if missing := [name for name in _FILES if name not in found]:
        raise FileNotFoundError(f"{folder} has no {', '.join(missing)}, packed (.gz) or not")
    return list(found.values())


def _find_file(folder: Path, name: str) -> Path | None:
    # Some archives spell it with a dot, and some unpackers put each file in a folder of its name.
    spellings = (name, name.replace("-idx", ".idx"))
    paths = (
        parent / f"{spelling}{suffix}"
        for parent in (folder, *(folder / spelling for spelling in spellings))
        for suffix in ("", ".gz")
        for spelling in spellings
    )
    return next((path for path in paths if path.is_file()), None)


def _download(dataset: str) -> list[Path]:
    root = download_folder()
    paths = [root / dataset / "raw" / name for name in _FILES]
    if all(path.is_file() for path in paths):
        return paths
    try:
        from torchvision import datasets  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError as error:
        raise ImportError(
            f"downloading {dataset} needs torchvision: pip install torchvision, "
            "or name a folder that has its files"
        ) from error
    try:
        getattr(datasets, dataset)(root, download=True)
    except RuntimeError as error:
        raise OSError(f"could not download {dataset} to {root}: {error}") from error
    return paths
