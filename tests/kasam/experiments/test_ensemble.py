import copy

import pytest
import torch
from torch import nn

from kasam import KASAM, SAM, LocalCorrection
from kasam.experiments.continual.ann import ANN
from kasam.experiments.continual.tasks import Data
from kasam.experiments.continual.training import Learners
from kasam.experiments.ensemble import stack


@pytest.mark.parametrize(
    "make",
    [lambda: SAM(2), lambda: KASAM(2), ANN, lambda: LocalCorrection(KASAM(2), torch.rand(9, 2))],
)
def test_models_train_together_as_each_would_alone(make):
    together = [make().double() for _ in range(3)]
    alone = copy.deepcopy(together)
    data = [Data(*torch.rand(50, 3, dtype=torch.float64).split(2, 1)) for _ in together]
    learners = Learners(together, 20, lambda epochs: None)
    learners.fit(lambda: data, data, epochs=1)
    curves = learners.fit(lambda: data, data, epochs=1)

    for model, member, (x, y), curve in zip(alone, together, data, curves, strict=True):
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-7)
        for rows in 2 * [slice(0, 20), slice(20, 40), slice(40, 50)]:
            optimizer.zero_grad()
            nn.functional.l1_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        torch.testing.assert_close(member.state_dict(), model.state_dict())
        assert curve["test"][-1] == pytest.approx((model(x) - y).abs().mean().item())


def test_other_parameters_are_refused():
    with pytest.raises(TypeError, match="LayerNorm"):
        stack([nn.Sequential(nn.LayerNorm(2)) for _ in range(2)])
