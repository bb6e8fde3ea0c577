"""Figure 6: with many bases and few points, a spline learns the points and stays zero between."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kasam.layers.sam import SAM


def fit_sine(densities: Sequence[int], seed: int) -> tuple[Tensor, Tensor, list[SAM]]:
    """Twenty points of sin(2 pi x), and a spline of each density after gradient descent on them."""
    x = torch.rand(20, 1, generator=torch.Generator().manual_seed(seed))
    y = torch.sin(2 * math.pi * x)
    models = [SAM(1, num_basis=density) for density in densities]
    for model in models:
        # The bases sum to one, so the mean squared error's curvature is at most 2 at any density.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        for _ in range(300):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return x, y, models
