"""Fits a smooth function, doubling the grid's density between rounds of training.

A cubic spline's error falls as the fourth power of the cell's width: 16 times a doubling.
"""

import torch
from torch import Tensor

import kasam


def target(x: Tensor) -> Tensor:
    return torch.sin(3 * x[:, :1]) + torch.exp(-2 * x[:, 1:] ** 2)


def train(model: kasam.SAM, optimizer: torch.optim.LBFGS, x: Tensor) -> None:
    y = target(x)
    start = (model(x) - y).square().mean().item()

    def closure() -> Tensor:
        optimizer.zero_grad()
        # L-BFGS has absolute thresholds, so each round's loss is scaled to start at one.
        loss = (model(x) - y).square().mean() / start
        loss.backward()
        return loss

    optimizer.step(closure)


def main() -> None:
    torch.manual_seed(0)
    x, test_x = 2 * torch.rand(2, 8000, 2, dtype=torch.float64) - 1
    model = kasam.SAM(2, num_basis=11, grid_range=(-1, 1), dtype=torch.float64)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    print("cells  test RMSE  gain")
    previous = None
    for _ in range(5):
        if previous is not None:
            kasam.refine(model, 2, optimizer)
        train(model, optimizer, x)
        error = (model(test_x) - target(test_x)).square().mean().sqrt().item()
        gain = "" if previous is None else f"  {previous / error:.1f}x"
        print(f"{model.grid_size:5}  {error:9.2e}{gain}")
        previous = error


if __name__ == "__main__":
    main()
