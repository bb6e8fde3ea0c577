"""The paper's schedule: AdamW with cosine annealing."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from kasam.experiments.autoencoder.cells import Settings
from kasam.experiments.autoencoder.processes import Processes
from kasam.models.kara import KARA


def as_pixels(images: Tensor, device: torch.device) -> Tensor:
    """Bytes of shape [N, height, width] as [N, 1, height, width] in [0, 1]."""
    return images.to(device).unsqueeze(1) / 255


class Trainer:
    """Trains `model` an epoch at a time. The processes share out each batch."""

    def __init__(
        self, model: KARA, images: Tensor, sparsity: float, settings: Settings, processes: Processes
    ) -> None:
        self.model, self.images = model.to(processes.device), images.to(processes.device)
        for layer in model.encoder:
            if isinstance(layer, nn.Conv2d):  # the baseline is much quicker so
                layer.weight.data = layer.weight.to(memory_format=torch.channels_last).data
        self.sparsity, self.settings, self.processes = sparsity, settings, processes
        self.history: list[dict[str, float]] = []
        self.steps = len(self.batches())
        if not self.steps:
            raise ValueError(
                f"batch normalisation needs two images in each of {processes.size} processes, but "
                f"a batch has {min(len(images), settings.batch_size)}"
            )
        self.network = nn.parallel.DistributedDataParallel(model) if processes.size > 1 else model
        self.optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.optimizer, settings.epochs * self.steps
        )

    def batches(self) -> list[Tensor]:
        """The next epoch's. They depend on its number alone, so a resumed run draws the same."""
        generator = np.random.default_rng([self.settings.seed, len(self.history)])
        order = torch.from_numpy(generator.permutation(len(self.images))).to(self.images.device)
        batches = order.split(self.settings.batch_size)
        return [batch for batch in batches if len(batch) >= 2 * self.processes.size]

    def step(self, batch: Tensor) -> Tensor:
        """Returns this process's part of the batch's objective."""
        device, rank, size = self.processes
        images = as_pixels(self.images[batch[rank::size]], device)
        self.optimizer.zero_grad()
        loss = self.model.objective(images, self.network(images), self.sparsity, self.settings.mu)
        # DDP takes a plain mean over the processes, whose shares may differ by an image.
        part = loss * (len(images) / len(batch))
        (part * size).backward()
        self.optimizer.step()
        self.schedule.step()
        return part.detach()

    def epoch(self, advance: Callable[[], object] = lambda: None) -> None:
        start = time.perf_counter()
        self.model.train()
        total = torch.zeros((), device=self.processes.device)
        for batch in self.batches():
            total += self.step(batch)
            advance()
        if self.processes.size > 1:
            dist.all_reduce(total)
        objective = total.item() / self.steps
        if not math.isfinite(objective):
            raise ValueError(f"training diverged in epoch {len(self.history) + 1}")
        self.history.append({"objective": objective, "seconds": time.perf_counter() - start})

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history} | {
            name: getattr(self, name).state_dict() for name in ("model", "optimizer", "schedule")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        for name in ("model", "optimizer", "schedule"):
            getattr(self, name).load_state_dict(state[name])
