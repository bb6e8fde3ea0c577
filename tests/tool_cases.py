"""A model of each kind, with inputs, for the tests of the tools."""

import copy
import itertools

import pytest
import torch
from torch import nn

import kasam

MODELS = {
    "linear": (lambda **grid: kasam.SplineLinear(3, 10, **grid), (3,)),
    "tanh base": (lambda **grid: kasam.SplineLinear(3, 2, base_activation=nn.Tanh, **grid), (2, 3)),
    "conv": (
        lambda **grid: kasam.SplineConv2d(4, 6, (2, 3), padding=1, groups=2, **grid),
        (4, 3, 4),
    ),
    "activation": (lambda **grid: kasam.SplineActivation(3, dim=1, **grid), (3, 2)),
    "sam": (lambda **grid: kasam.SAM(3, 2, num_basis=(7, 8, 13), **grid), (3,)),
    "kasam": (lambda **grid: kasam.KASAM(2, 2, num_basis=(6, 12), **grid), (2,)),
}
every_model = pytest.mark.parametrize("kind", MODELS)


def build(kind, rows=200, dtype=torch.float64, **grid):
    """A model with random weights, and normal inputs for it."""
    make, shape = MODELS[kind]
    return randomized(make(dtype=dtype, **grid)), torch.randn(rows, *shape, dtype=dtype)


def randomized(model):
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model


def stack(*widths, **keywords):
    pairs = itertools.pairwise(widths)
    layers = [kasam.SplineLinear(*pair, dtype=torch.float64, **keywords) for pair in pairs]
    return randomized(nn.Sequential(*layers))


def layers_of(model):
    return [each for each in model.modules() if isinstance(each, kasam.SplineLayer)]


def train(model, optimizer, x, steps=3):
    """The losses of a few steps towards an output of one."""

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    return [float(optimizer.step(closure).detach()) for _ in range(steps)]


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


class Twice(nn.Module):
    """Calls one layer on x and on x + 5."""

    def __init__(self, layer):
        super().__init__()
        self.layer = self.alias = layer

    def forward(self, x):
        return self.layer(x) + self.alias(x=x + 5)
