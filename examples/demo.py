"""Trains one KAN on generated data twice: on the fused kernels, and on a dense basis."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from kasam import SplineLinear
from kasam.bench import to_dense

FEATURES, WIDTH, GRID_SIZE = 32, 64, 20
STEPS, WARM_UP, BATCH = 300, 10, 512


def make_data(rows: int) -> tuple[Tensor, Tensor]:
    """A wave of its own frequency along each feature, summed and squashed."""
    x = torch.rand(rows, FEATURES) * 2 - 1
    waves = torch.sin(x * torch.linspace(1, 8, FEATURES))
    return x, torch.tanh(waves.sum(1, keepdim=True) / FEATURES**0.5)


def train(name: str, model: nn.Module, x: Tensor, y: Tensor) -> float:
    """Takes one pass over the data, and returns the seconds a step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    seconds = []
    batches = zip(x.split(BATCH), y.split(BATCH), strict=True)
    for inputs, targets in tqdm(batches, name, STEPS, leave=False, disable=None):
        start = time.perf_counter()
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        schedule.step()
    return sum(seconds[WARM_UP:]) / len(seconds[WARM_UP:])


def main() -> None:
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = make_data(STEPS * BATCH), make_data(4096)
    fused = nn.Sequential(
        SplineLinear(FEATURES, WIDTH, grid_size=GRID_SIZE),
        SplineLinear(WIDTH, 1, grid_size=GRID_SIZE),
    )
    models = {"fused": fused, "dense basis, eager": to_dense(fused)}

    print(
        f"A {FEATURES} -> {WIDTH} -> 1 KAN with {GRID_SIZE} cells: {STEPS} steps of {BATCH} rows "
        f"from the same weights, on {torch.get_num_threads()} CPU threads\n"
    )
    print(f"{'':<20}{'ms a step':>10}{'test R^2':>10}")
    seconds = []
    for name, model in models.items():
        seconds.append(train(name, model, x, y))
        with torch.no_grad():
            score = 1 - F.mse_loss(model(test_x), test_y) / test_y.var()
        print(f"{name:<20}{seconds[-1] * 1000:>10.2f}{score:>10.4f}")
    print(f"\nSpeed-up: {seconds[1] / seconds[0]:.1f}x, with the optimiser's time included\n")


if __name__ == "__main__":
    main()
