"""The tile table, tiles.json, which has a section for each family of cards."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

TABLE_PATH = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    """The most that one program takes on. A plan cuts it down to a smaller problem."""

    rows: int
    lanes: int  # edges times bases in a matrix product, and otherwise edges
    outputs: int  # for the histogram, outputs times bases
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True, eq=False)
class Card:
    """What plans know of a device."""

    multiprocessors: int
    limits: dict[str, int]  # the largest K at which each dense kernel is chosen
    tiles: dict[str, Tile]


def read_table(path: Path = TABLE_PATH) -> dict[str, Any]:
    return dict(json.loads(path.read_text()))


def make_card(section: dict[str, Any], multiprocessors: int) -> Card:
    tiles = {name: Tile(*tile) for name, tile in section["tiles"].items()}
    return Card(multiprocessors, section["limits"], tiles)


def family(index: int) -> str:
    """Hopper has its own section. The other fits the least shared memory of any newer card."""
    return "sm_90" if torch.cuda.get_device_capability(index)[0] == 9 else "sm_80"


@functools.cache
def card_at(index: int) -> Card:
    """The CUDA device with this index, or for -1 the interpreter."""
    if index < 0:
        return make_card(read_table()["sm_90"], 1)
    multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
    return make_card(read_table()[family(index)], multiprocessors)
