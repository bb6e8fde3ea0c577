"""Argument types that several sub-commands share."""

import argparse
import math
from pathlib import Path

import torch

from kasam import environment
from kasam.bench.cases import dtype_name
from kasam_ops.checks import DTYPES

DTYPE_NAMES = {dtype_name(dtype): dtype for dtype in DTYPES}


def device(text: str) -> torch.device:
    """A device that this machine has."""
    try:
        named = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected cpu, cuda, cuda:1, ..., got {text!r}") from None
    kinds = [each.type for each in environment.devices()]
    if named.type not in kinds:
        raise argparse.ArgumentTypeError(f"torch finds no {text} here, only {' and '.join(kinds)}")
    if named.type != "cpu" and (named.index or 0) >= torch.accelerator.device_count():
        count = torch.accelerator.device_count()
        raise argparse.ArgumentTypeError(f"torch finds {count} {named.type} devices, got {text}")
    return named


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def non_negative_float(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")
    return float(text)


def check_writable(path: Path) -> None:
    """Fails now, and not after minutes of timing, without touching earlier results."""
    existed = path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()
    if not existed:
        path.unlink()
