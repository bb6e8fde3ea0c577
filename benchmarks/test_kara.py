"""A whole KARA training step at the paper's batch size, with its objective and AdamW.

The target is that "kasam", which has the sparsity penalty, takes at most 15% longer than
"no-penalty".
"""

import pytest
import torch

from kasam.bench import to_dense
from kasam.bench.timing import synchronize
from kasam.experiments.autoencoder.cells import Cell, Settings
from kasam.experiments.autoencoder.processes import Processes
from kasam.experiments.autoencoder.training import Trainer


@pytest.mark.parametrize("contender", ["no-penalty", "kasam", "dense", "dense-compiled"])
def test_training_step(benchmark, request, compile_model, contender):
    device, settings = request.config.getoption("device"), Settings()
    torch.manual_seed(0)
    model = Cell().build((1, 28, 28), settings)
    if contender.startswith("dense"):
        model = to_dense(model)
    if contender == "dense-compiled":
        compile_model(model)
    images = torch.randint(256, (settings.batch_size, 28, 28), dtype=torch.uint8)
    sparsity = 0 if contender == "no-penalty" else Cell().sparsity
    trainer = Trainer(model, images, sparsity, settings, Processes(device))
    (batch,) = trainer.batches()

    def step():
        trainer.step(batch)
        synchronize(device)

    benchmark.group = f"KARA, {len(batch)} images: training step"
    benchmark.pedantic(step, rounds=20, warmup_rounds=2)
