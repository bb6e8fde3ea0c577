"""One small instance of every public layer. The tests of PyTorch's features run on them all."""

import copy
import dataclasses
from collections.abc import Callable

import pytest
import torch

import kasam
import kasam_ops
from kasam.accuracy import TOLERANCE, relative_error


@dataclasses.dataclass(frozen=True)
class Layer:
    """How to build a layer, and the shape of one sample. The options differ on purpose."""

    construct: Callable[..., torch.nn.Module]
    sample: tuple

    def build(self, dtype=torch.float64, seed=0):
        """The layer with weights that are all far from zero, which hides mistakes."""
        torch.manual_seed(seed)
        module = self.construct().to(dtype)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.copy_(torch.randn(parameter.shape) * 0.3)
        return module

    def batch(self, rows=4, dtype=torch.float64, seed=1):
        """Inputs on both sides of the range's ends."""
        generator = torch.Generator().manual_seed(seed)
        return (torch.rand(rows, *self.sample, generator=generator) * 2.6 - 1.2).to(dtype)


_PER_FEATURE = (torch.tensor([-1.0, -0.5, -0.9]), torch.tensor([1.0, 0.7, 1.2]))
LAYERS = {
    "SplineLinear": Layer(lambda: kasam.SplineLinear(3, 5, grid_range=_PER_FEATURE), (3,)),
    "SplineActivation": Layer(lambda: kasam.SplineActivation(3, extrapolation="periodic"), (3,)),
    "SplineConv1d": Layer(
        lambda: kasam.SplineConv1d(2, 4, 2, groups=2, dilation=2, base_activation=torch.nn.Tanh),
        (2, 5),
    ),
    "SplineConv2d": Layer(
        lambda: kasam.SplineConv2d(2, 3, (3, 2), stride=(2, 1), padding=1), (2, 4, 3)
    ),
    "SplineConv3d": Layer(
        lambda: kasam.SplineConv3d(1, 2, 2, bias=False, spline_order=4, extrapolation="linear"),
        (1, 2, 3, 2),
    ),
    "SAM": Layer(lambda: kasam.SAM(3, 2, num_basis=(5, 40)), (3,)),
    "KASAM": Layer(lambda: kasam.KASAM(3, 2, hidden_features=2, num_basis=7), (3,)),
}


def for_layers(*names):
    """Runs a test with each of these layers as its argument `layer`."""
    return pytest.mark.parametrize("layer", [LAYERS[name] for name in names], ids=names)


for_every_layer = for_layers(*LAYERS)


def assert_close(actual, expected, dtype=torch.float64):
    """Compares two tensors, or two nests of them, to the dtype's tolerance."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, torch.Tensor):
        assert relative_error(actual.to_dense(), expected) <= TOLERANCE[dtype]
        return
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, dtype)


def loss_of(y):
    """A loss with a different slope for every output."""
    return (y * torch.arange(1, y.numel() + 1).view(y.shape).sin()).sum()


def training_results(module, x, run=None):
    """y, and the gradients of x and of the parameters."""
    x = x.detach().requires_grad_()
    y = (module if run is None else run)(x)
    return [y, *torch.autograd.grad(loss_of(y), [x, *module.parameters()])]


def reference_results(module, x):
    """`training_results` on the dense reference, in float64."""
    with kasam_ops.use_backend("reference"):
        return training_results(copy.deepcopy(module).double(), x.double())
