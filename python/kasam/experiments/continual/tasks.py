"""The target functions, and one trial's data.

Task 1 is a function on the unit square. Task 2 is the same function with a patch set to zero,
and its training data lies in that patch alone.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

PATCH = (0.45, 0.55)
NOISE_STD = 0.05  # the paper's text says variance, but its tables need this
NOISE_MAE = NOISE_STD * math.sqrt(2 / math.pi)


def _target_a(x1: Tensor, x2: Tensor) -> Tensor:
    return (4 * math.pi * x1).cos() * (-((2 * x1 - 1) ** 2)).exp() + (math.pi * x2).sin()


def _target_b(x1: Tensor, x2: Tensor) -> Tensor:
    u, v = 10 * x1 - 5, 10 * x2 - 5
    return 2 * (-(u**2) - v**2).exp() + u.sin() ** 2 + v.sin() ** 2


def _target_c(x1: Tensor, x2: Tensor) -> Tensor:
    return 1 + (20 * x1 - 10).cos() * (20 * x2 - 10).cos()


TARGETS = {"A": _target_a, "B": _target_b, "C": _target_c}


def in_patch(x: Tensor) -> Tensor:
    return ((x >= PATCH[0]) & (x <= PATCH[1])).all(-1)


def target(experiment: str, task: int, x: Tensor) -> Tensor:
    """The noiseless [rows, 1] values of task 1 or 2 at x [rows, 2]."""
    y = TARGETS[experiment](*x.split(1, -1))
    return y if task == 1 else y.masked_fill(in_patch(x).unsqueeze(-1), 0)


def pixels(side: int = 100) -> Tensor:
    """The [side * side, 2] centres of a picture of the square, with x1 along its rows."""
    centres = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(centres, centres).flip(1)


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a trial's results. The defaults are the paper's."""

    seed: int = 0
    points: int = 10_000
    batch_size: int = 100
    task1_epochs: int = 200
    task2_epochs: int = 20


class Data(NamedTuple):
    x: Tensor
    y: Tensor


class Trial:
    """One model's data and random numbers. The models of a trial see the same data."""

    def __init__(
        self, settings: Settings, experiment: str, number: int, model: str, device: torch.device
    ) -> None:
        self.settings, self.number, self.device = settings, number, device
        key = [settings.seed, ord(experiment), number, zlib.crc32(model.encode())]
        generator = _generator(key[:3])

        def draw(task: int, lo: float = 0.0, hi: float = 1.0) -> Data:
            x = torch.empty(settings.points, 2).uniform_(lo, hi, generator=generator).clamp_(lo, hi)
            noise = NOISE_STD * torch.randn(settings.points, 1, generator=generator)
            return Data(x.to(device), (target(experiment, task, x) + noise).to(device))

        self.train1, self.test1 = draw(1), draw(1)
        self.train2, self.test2 = draw(2, *PATCH), draw(2)
        # Only 1% of the test set is in the patch, too few to score it by.
        self.test_inside = draw(2, *PATCH)
        outside = ~in_patch(self.test2.x)
        self.test_outside = Data(self.test2.x[outside], self.test2.y[outside])
        self.generator = _generator(key)

    def build(self, make: Callable[[], nn.Module]) -> nn.Module:
        """A model with this trial's initial weights. torch's own generator is left as it was."""
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators, device_type=self.device.type):
            torch.manual_seed(int(torch.randint(2**62, (), generator=self.generator)))
            return make().to(self.device)

    def shuffled(self, data: Data) -> Data:
        order = torch.randperm(len(data.x), generator=self.generator).to(self.device)
        return Data(data.x.index_select(0, order), data.y.index_select(0, order))


def _generator(key: list[int]) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
