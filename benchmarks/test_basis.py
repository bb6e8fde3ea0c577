"""`spline_basis`, against the same taps in compiled stock operators."""

import pytest
import torch

import kasam
from kasam.bench.gather import Taps
from kasam.bench.timing import synchronize
from kasam_ops import spline_basis


@pytest.mark.parametrize("contender", ["kasam", "compiled"])
@pytest.mark.parametrize("shape", [(7, 5, 8), (1000, 77, 19), (100_003, 31, 1000)], ids=str)
def test_basis(request, benchmark, compile_model, shape, contender):
    rows, features, num_basis = shape
    benchmark.group = f"spline_basis of {rows} x {features} values, K = {num_basis}"
    device = request.config.getoption("device")
    x = torch.rand(rows, features, device=device) * 2 - 1
    taps = Taps(kasam.SplineLinear(features, 1, grid_size=num_basis - 3, device=device))
    if contender == "compiled":
        compile_model(taps)

    def run():
        spline_basis(x, num_basis) if contender == "kasam" else taps(x)
        synchronize(device)

    run()
    benchmark(run)
