"""The training loop, for a group of trials at once."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import torch
from torch import nn

from kasam.experiments.continual.tasks import Data
from kasam.experiments.ensemble import stack
from kasam.experiments.workers import Advance

# Testing costs a third of an epoch, so a long curve is tested at only this many places.
_TESTS_PER_CURVE = 20


class Curve(TypedDict):
    """Mean absolute errors. Entry 0 of each list is from before training."""

    train: list[float]  # for every epoch, the mean over its batches
    test_epochs: list[int]
    test: list[float]


@torch.no_grad()
def mean_error(model: nn.Module, data: Data) -> float:
    return float((model(data.x) - data.y).abs().mean())


class Learners:
    """Independent models, and the Adam state that they carry from one task into the next."""

    def __init__(
        self, models: Sequence[nn.Module], batch_size: int, advance: Advance, lr: float = 1e-3
    ) -> None:
        self.models, self.batch_size, self.advance, self.lr = models, batch_size, advance, lr
        self.ensemble = stack(models)
        trainable = [each for each in self.ensemble.parameters() if each.requires_grad]
        self.optimizer = torch.optim.Adam(trainable, lr, eps=1e-7, fused=True)  # Keras's eps

    def fit(
        self,
        next_epoch: Callable[[], Sequence[Data]],
        tests: Sequence[Data],
        epochs: int,
        decay: bool = False,
    ) -> list[Curve]:
        """Trains each model on its part of `next_epoch()`. `decay` lowers the rate linearly."""
        curves = [Curve(train=[], test_epochs=[], test=[]) for _ in self.models]
        for epoch in range(epochs + 1):
            if epoch:
                share = 1 - (epoch - 1) / epochs if decay else 1
                self.optimizer.param_groups[0]["lr"] = self.lr * share
                errors = self._train(next_epoch())
                self.advance(len(self.models))
            else:
                errors = list(map(mean_error, self.models, next_epoch()))
            tested = epoch == epochs or epoch % max(1, epochs // _TESTS_PER_CURVE) == 0
            for model, curve, error, test in zip(self.models, curves, errors, tests, strict=True):
                curve["train"].append(error)
                if tested:
                    curve["test_epochs"].append(epoch)
                    curve["test"].append(mean_error(model, test))
        return curves

    def _train(self, data: Sequence[Data]) -> list[float]:
        # Models are the faster axis in memory, as the grouped kernels want them.
        x, y = (torch.stack(part, 1).transpose(0, 1) for part in zip(*data, strict=True))
        residuals = []
        for inputs, targets in zip(
            x.split(self.batch_size, 1), y.split(self.batch_size, 1), strict=True
        ):
            outputs = self.ensemble(inputs)
            residuals.append(outputs.detach() - targets)
            self.optimizer.zero_grad()
            outputs.backward(residuals[-1].sign() / targets.shape[1])  # of each model's own MAE
            self.optimizer.step()
        return torch.cat(residuals, 1).abs().mean((1, 2)).tolist()
