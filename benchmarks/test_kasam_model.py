"""A whole KASAM training step, with its loss and Adam, against the same model on the dense basis.

The targets are 3x at the paper's size and 10x at the large one. "nn.Linear" is the floor: what
the loss, autograd and the optimiser cost around next to no model.
"""

import pytest
import torch
from torch import nn

from kasam import KASAM
from kasam.bench.dense import to_dense
from kasam.bench.timing import synchronize

SIZES = {"paper": (100, 2, 3), "large": (4096, 16, 33)}  # rows, inputs, hidden features


@pytest.mark.parametrize("contender", ["kasam", "dense", "dense-compiled", "nn.Linear"])
@pytest.mark.parametrize("size", SIZES)
def test_training_step(benchmark, request, compile_model, size, contender):
    rows, inputs, hidden = SIZES[size]
    device = request.config.getoption("device")
    torch.manual_seed(0)
    model = KASAM(inputs, hidden_features=hidden, device=device)
    if contender == "nn.Linear":
        model = nn.Linear(inputs, 1, device=device)
    elif contender != "kasam":
        model = to_dense(model)
    if contender == "dense-compiled":
        compile_model(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = torch.rand(rows, inputs, device=device), torch.rand(rows, 1, device=device)

    def step():
        optimizer.zero_grad()
        nn.functional.l1_loss(model(x), y).backward()
        optimizer.step()
        synchronize(device)

    step()  # compiles
    benchmark.group = f"KASAM, {rows} rows of {inputs} inputs: training step"
    benchmark(step)
