import pytest
import torch
from torch import nn

import kasam
from tool_cases import Twice, build, every_model


def test_shares_by_feature_and_the_table():
    layer = kasam.SplineLinear(2, 1, grid_range=(0.1, 0.7))
    x = torch.tensor([[0.1, 0.0], [0.7, 0.8], [0.3, 9.0], [0.3, torch.nan]])
    report = kasam.out_of_range(nn.Sequential(layer), x)
    assert report == {"0": 0.5}
    shares = [kind["0"].tolist() for kind in (report.below, report.above, report.nan)]
    assert shares == [[0, 0.25], [0, 0.5], [0, 0.25]]
    row = str(report).splitlines()[1].split()
    assert row == ["0", "50.00%", "12.50%", "25.00%", "12.50%", "1", "(100.00%)"]


@every_model
def test_every_kind_of_layer(kind):
    model, x = build(kind, grid_range=(-1, 2))
    share = next(iter(kasam.out_of_range(model, x).values()))
    assert share == pytest.approx(((x < -1) | (x > 2)).double().mean().item())


def test_channels_are_features():
    x = torch.zeros(2, 3, 3)
    x[1] = 5
    assert kasam.out_of_range(kasam.SplineConv2d(2, 1, 1), x).above[""].tolist() == [0, 1]


def test_all_calls_count():
    assert kasam.out_of_range(Twice(kasam.SplineLinear(1, 1)), torch.zeros(3, 1)) == {"layer": 0.5}
