"""Solves Poisson's equation on a square with a physics-informed network of spline layers.

    -laplacian(u) = f inside [-1, 1]^2, and u = 0 on its edge

The Laplacian comes from autograd, so each step takes third derivatives of the fused kernels.
"""

import argparse
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import kasam


def exact(points: Tensor) -> Tensor:
    """The solution, which training never sees."""
    return torch.sin(math.pi * points).prod(-1)


def source(points: Tensor) -> Tensor:
    return 2 * math.pi**2 * exact(points)


def build_network() -> nn.Module:
    """2 -> 32 -> 32 -> 1, with 13 cubic bases on every edge."""
    return nn.Sequential(
        kasam.SplineLinear(2, 32, grid_size=10),
        kasam.SplineLinear(32, 32, grid_size=10, grid_range=(-3.0, 3.0)),
        kasam.SplineLinear(32, 1, grid_size=10, grid_range=(-3.0, 3.0)),
    )


def solution(network: nn.Module, points: Tensor) -> Tensor:
    """The network times a factor that is zero on the edge, so the boundary needs no loss."""
    return network(points).squeeze(-1) * (1 - points[:, 0] ** 2) * (1 - points[:, 1] ** 2)


def residual_loss(network: nn.Module, points: Tensor) -> Tensor:
    target = source(points)
    points = points.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(solution(network, points).sum(), points, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]
        for axis in range(2)
    )
    return (laplacian + target).square().mean()


@torch.no_grad()
def relative_error(network: nn.Module) -> float:
    """The relative L2 error on a regular grid."""
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2)
    return float((solution(network, points) - exact(points)).norm() / exact(points).norm())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--points", type=int, default=4096, help="new points for each step")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    network = build_network()
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, options.steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = residual_loss(network, torch.rand(options.points, 2) * 2 - 1)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:5d}  residual {loss.item():.2e}")
    print(f"relative L2 error: {relative_error(network):.2e}")


if __name__ == "__main__":
    main()
