"""The ways in which users run a model. A step's first result is the same for every contender."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, func, nn

from kasam.layers.base import SplineLayer
from kasam.optim import LazyAdam

Step = Callable[[], tuple[Tensor, ...]]


class Mode(NamedTuple):
    """One way to run a model.

    Attributes:
        prepare: makes the step from a module, x and a gradient for y.
        passes: how often a step has to visit each edge, at the least.
        compiles: what of a baseline `torch.compile` can take. It has no double backward.
        first_order: whether a plain backward pass is all that the step asks of an operator.
    """

    prepare: Callable[[nn.Module, Tensor, Tensor], Step]
    passes: int
    compiles: Literal["module", "step", "nothing"] = "module"
    first_order: bool = True


def _inference(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    module.eval().requires_grad_(False)
    x = x.detach()
    return lambda: (module(x),)


def _training(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    leaves = (x, *module.parameters())

    def step() -> tuple[Tensor, ...]:
        y = module(x)
        return y, *torch.autograd.grad(y, leaves, upstream)

    return step


def _autocast(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    leaves, upstream = (x, *module.parameters()), upstream.bfloat16()

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(x.device.type, torch.bfloat16):
            y = module(x)
        return y, *torch.autograd.grad(y, leaves, upstream)

    return step


def _sparse(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    """With the optimiser, since a sparse gradient only pays there."""
    tables = [each.weight for each in module.modules() if isinstance(each, nn.EmbeddingBag)]
    others = [each for each in module.parameters() if not any(each is t for t in tables)]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.SparseAdam(tables)] if tables else []
    if any(isinstance(each, SplineLayer) and each.spec.sparse for each in module.modules()):
        optimizers.append(LazyAdam(others, fused=True))
    elif others:
        optimizers.append(torch.optim.Adam(others, fused=True))
    x = x.detach()

    def step() -> tuple[Tensor, ...]:
        y = module(x)
        y.backward(upstream)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return (y,)

    return step


def _double_backward(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    """The parameters' gradients of a penalty on x's."""
    parameters = list(module.parameters())

    def step() -> tuple[Tensor, ...]:
        (slope,) = torch.autograd.grad(module(x), x, upstream, create_graph=True)
        penalty = slope.square().sum()
        return slope, *torch.autograd.grad(penalty, parameters, materialize_grads=True)

    return step


def _per_sample_gradients(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    parameters = {name: each.detach() for name, each in module.eval().named_parameters()}
    x = x.detach()

    def loss(parameters: dict[str, Tensor], sample: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
        y = func.functional_call(module, parameters, sample.unsqueeze(0))[0]
        return (y * pull).sum(), y

    def step() -> tuple[Tensor, ...]:
        gradients, y = func.vmap(func.grad(loss, has_aux=True), (None, 0, 0))(
            parameters, x, upstream
        )
        return y, *gradients.values()

    return step


def _jvp(module: nn.Module, x: Tensor, upstream: Tensor) -> Step:
    module.eval().requires_grad_(False)
    x, direction = x.detach(), torch.ones_like(x)
    return lambda: func.jvp(module, (x,), (direction,))[::-1]


MODES = {
    "inference": Mode(_inference, 1),
    "training": Mode(_training, 3),
    "compile": Mode(_training, 3),
    "autocast": Mode(_autocast, 3),
    "sparse": Mode(_sparse, 2),
    "double-backward": Mode(_double_backward, 3, "nothing", first_order=False),
    "per-sample-gradients": Mode(_per_sample_gradients, 2, "step", first_order=False),
    "jvp": Mode(_jvp, 2, "step", first_order=False),
}
