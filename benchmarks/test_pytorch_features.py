"""Higher derivatives, sparse steps, the compiler and the cost of a call. Each group is a target."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import kasam
from kasam.bench.dense import to_dense
from kasam.bench.timing import synchronize

POISSON = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "poisson.py"))


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    return request.config.getoption("device")


def time_steps(benchmark, optimizer, loss, device):
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        synchronize(device)

    step()  # compiles, and allocates the optimiser's state
    benchmark(step)


@pytest.mark.parametrize("contender", ["kasam", "dense"])
def test_poisson_step(benchmark, device, contender):
    """The dense basis runs eagerly, since `torch.compile` has no double backward."""
    benchmark.group = "Poisson step, 4096 points: kasam at least 5x faster"
    network, points = POISSON["build_network"](), torch.rand(4096, 2, device=device) * 2 - 1
    network = (network if contender == "kasam" else to_dense(network)).to(device)
    optimizer = torch.optim.Adam(network.parameters())
    time_steps(benchmark, optimizer, lambda: POISSON["residual_loss"](network, points), device)


@pytest.mark.parametrize("num_basis", [1_000, 1_000_000])
def test_sparse_step(benchmark, device, num_basis):
    """Every step draws new inputs, so that the large table's rows are not in the cache."""
    benchmark.group = "SAM(16, 8) step, 64 rows: K = 1,000,000 at most 2x slower"
    model = kasam.SAM(16, 8, num_basis=num_basis, sparse=True, device=device)
    target = torch.rand(64, 8, device=device)

    def loss():
        return nn.functional.mse_loss(model(torch.rand(64, 16, device=device)), target)

    time_steps(benchmark, kasam.optim.LazyAdam(model.parameters()), loss, device)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("shape", [(1024, 784, 64), (1024, 256, 256), (64, 16, 16)], ids=str)
def test_compiled_step(benchmark, device, shape, mode):
    rows, inputs, outputs = shape
    benchmark.group = f"SplineLinear({inputs}, {outputs}) step, {rows} rows: compiled no slower"
    model = kasam.SplineLinear(inputs, outputs, device=device)
    x = torch.randn(rows, inputs, device=device, requires_grad=True)
    target = torch.randn(rows, outputs, device=device)

    def loss(x):
        return nn.functional.mse_loss(model(x), target)

    if mode == "compiled":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=True, dynamic=True)
    time_steps(benchmark, torch.optim.SGD([x, *model.parameters()]), lambda: loss(x), device)


@pytest.mark.parametrize("layer", [kasam.SplineLinear, nn.Linear], ids=lambda each: each.__name__)
def test_one_sample(benchmark, layer):
    benchmark.group = "one sample through (64, 64) on the CPU: at most 2x nn.Linear"
    module, x = layer(64, 64), torch.randn(1, 64)
    with torch.no_grad():
        benchmark.pedantic(module, (x,), iterations=200, rounds=200, warmup_rounds=5)
