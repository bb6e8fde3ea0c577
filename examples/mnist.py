"""Trains SplineLinear(784, 64) -> SplineLinear(64, 10) on MNIST.

Then it times an epoch of the same model on a dense basis, for comparison.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import kasam
from kasam import data
from kasam.bench import to_dense
from kasam.cli import options

BATCH_SIZE = 128


def make_model() -> nn.Module:
    return nn.Sequential(
        kasam.SplineLinear(784, 64),
        kasam.SplineLinear(64, 10, grid_range=(-8.0, 8.0)),  # sums of 784 edges spread wide
    )


class Trainer:
    """AdamW on a one-cycle schedule."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.batch_size = min(BATCH_SIZE, len(images))
        self.steps = len(images) // self.batch_size
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, max_lr=6e-3, total_steps=epochs * self.steps
        )
        # The first pass is slow, all the more when it compiles, so no epoch's time includes it.
        self.loss(torch.arange(self.batch_size)).backward()

    def loss(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(
            self.model(self.images[batch]), self.labels[batch], label_smoothing=0.1
        )

    def epoch(self, title: str) -> tuple[float, float]:
        """Returns the mean loss and the seconds taken."""
        start = time.perf_counter()
        order = torch.randperm(len(self.images), device=self.images.device)
        batches = order[: self.steps * self.batch_size].split(self.batch_size)
        total = self.images.new_zeros(())
        for batch in tqdm(batches, desc=title, leave=False):
            self.optimizer.zero_grad()
            loss = self.loss(batch)
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
            total += loss.detach()
        return float(total) / self.steps, time.perf_counter() - start


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) == labels).float().mean())


def as_tensors(split: data.Split, device: torch.device) -> tuple[Tensor, Tensor]:
    if split.images.shape[1:] != (28, 28):
        raise ValueError(f"expected images of (28, 28), got {tuple(split.images.shape[1:])}")
    return split.images.to(device).flatten(1) / 255, split.labels.to(device)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="with the IDX files; default: download")
    parser.add_argument("--dataset", choices=data.DATASETS, default="mnist")
    parser.add_argument("--epochs", type=options.positive_int, default=5)
    parser.add_argument("--device", type=options.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline", choices=("compiled", "eager", "none"), default="compiled")
    args = parser.parse_args(argv)
    try:
        train, test = (as_tensors(each, args.device) for each in data.load(args.dataset, args.data))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")

    torch.manual_seed(args.seed)
    model = make_model().to(args.device)
    dense = to_dense(model)
    trainer, times = Trainer(model, *train, args.epochs), []
    for epoch in range(1, args.epochs + 1):
        title = f"epoch {epoch}/{args.epochs}"
        loss, seconds = trainer.epoch(title)
        times.append(seconds)
        print(f"{title}: loss {loss:.4f}, test accuracy {accuracy(model, *test):.2%}", flush=True)
    ours = statistics.median(times)
    print(f"time per epoch, kasam: {ours:.2f} s", flush=True)

    if args.baseline == "compiled":
        print("compiling the dense baseline", file=sys.stderr)
        dense.compile(dynamic=False)
    if args.baseline != "none":
        _, theirs = Trainer(dense, *train, args.epochs).epoch("dense baseline")
        print(f"time per epoch, dense {args.baseline}: {theirs:.2f} s ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
