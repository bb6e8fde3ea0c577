"""The tools on SplineLinear(1024, 1024) and 4096 rows. Each should take seconds at most."""

import pytest
import torch
from torch import nn

import kasam
from kasam.bench.timing import synchronize

WIDTH, ROWS = 1024, 4096
EVEN = torch.linspace(-2.2, 2.2, 12)
UNEVEN = torch.tensor([-4.2, -3.5, -2.7, -1.9, -0.5, -0.2, 0.1, 0.5, 1.8, 2.6, 3.4, 4.1])


def convert(layer, knots):
    state = {
        "base_weight": layer.base_weight,
        "spline_weight": layer.spline_weight.permute(2, 0, 1),
        "grid": knots.expand(WIDTH, -1),
    }
    return kasam.convert.from_efficient_kan(state)


TOOLS = {
    "refine": lambda layer, x: kasam.refine(layer),
    "fit_range": kasam.fit_range,
    "out_of_range": kasam.out_of_range,
    "prune": lambda layer, x: kasam.prune(layer, 0.01),
    "prune on data": lambda layer, x: kasam.prune(layer, 0.01, x),
    "plot.edges": lambda layer, x: kasam.plot.edges(layer),
    "plot.network": lambda layer, x: kasam.plot.network(layer),
    "replace_linear": lambda layer, x: kasam.replace_linear(nn.Linear(WIDTH, WIDTH)),
    "convert even knots": lambda layer, x: convert(layer, EVEN),
    "convert uneven knots": lambda layer, x: convert(layer, UNEVEN),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tool(benchmark, request, tool):
    device = request.config.getoption("device")

    def fresh():
        torch.manual_seed(0)
        layer = kasam.SplineLinear(WIDTH, WIDTH, device=device)
        return (layer, torch.randn(ROWS, WIDTH, device=device)), {}

    def run(layer, x):
        TOOLS[tool](layer, x)
        synchronize(device)

    benchmark.group = f"tools on SplineLinear({WIDTH}, {WIDTH})"
    benchmark.pedantic(run, setup=fresh, rounds=2)
