"""Who races: the one definition that `kasam bench` and benchmarks/ share."""

import dataclasses
import importlib.util
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from kasam.bench.adapters import Inkan, OnBackend, Torchcurves, WithBaseTerm
from kasam.bench.cases import Case
from kasam.bench.dense import to_dense
from kasam.bench.gather import EmbeddingBag
from kasam.bench.memory import capacity
from kasam.layers.base import SplineLayer
from kasam_ops.backends import why_unavailable
from kasam_ops.spec import compute_dtype

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclasses.dataclass(frozen=True)
class Setting:
    """A case on a device. `compile` is False to keep every contender off `torch.compile`."""

    case: Case
    device: torch.device
    compile: bool = True


@dataclasses.dataclass(frozen=True)
class Contender:
    """One implementation of a case's layer.

    Attributes:
        role: the speed-up is over the fastest "baseline"; "context" is only shown beside them.
        build: its module, from our layer.
        obstacle: why it cannot compute a setting, if it cannot.
        scratch: roughly how many numbers a step allocates for each value of x.
        channels_last: whether it is fastest on images in that layout.
    """

    name: str
    role: Literal["ours", "baseline", "context"]
    build: Callable[[SplineLayer, Setting], nn.Module]
    obstacle: Callable[[Setting], str | None] = lambda setting: None
    scratch: Callable[[Case], int] = lambda case: 0
    channels_last: bool = False

    def why_not(self, setting: Setting) -> str | None:
        """Why it stays out of this race; None if it takes part."""
        case = setting.case
        numbers = self.scratch(case) * math.prod(case.input_shape)
        needed = numbers * compute_dtype(case.dtype).itemsize
        # CUDA reports a shortage and carries on; a host that runs out kills the process.
        if setting.device.type != "cuda" and needed > capacity() / 2:
            return self.obstacle(setting) or f"would need about {needed / 2**30:.0f} GiB"
        return self.obstacle(setting)


class Entry:
    """A contender built for a setting, with the two passes that are timed."""

    def __init__(
        self,
        contender: Contender,
        setting: Setting,
        layer: SplineLayer,
        x: Tensor,
        upstream: Tensor,
    ) -> None:
        self.module = contender.build(layer, setting)
        if contender.channels_last and x.dim() in _CHANNELS_LAST:
            layout = _CHANNELS_LAST[x.dim()]
            x, upstream = (each.clone(memory_format=layout) for each in (x, upstream))
        self.x, self.upstream = x.detach().requires_grad_(), upstream
        self.leaves = (self.x, *self.module.parameters())

    def step(self) -> tuple[Tensor, ...]:
        """The forward and backward passes: y, then the gradients of x and of each parameter."""
        y = self.module(self.x)
        return y, *torch.autograd.grad(y, self.leaves, self.upstream)

    def forward(self) -> Tensor:
        """The forward pass alone. Call it with gradients off."""
        return self.module(self.x)


def _compiled_dense(layer: SplineLayer, setting: Setting) -> nn.Module:
    dense = to_dense(layer)
    dense.compile(dynamic=False, fullgraph=True)
    return dense


def _linear_only(setting: Setting) -> str | None:
    return "has no convolution" if setting.case.size else None


def _missing(package: str) -> str | None:
    found = importlib.util.find_spec(package) is not None
    return None if found else "not installed: pip install inkan torchcurves"


def _same_as(extrapolation: str | None, case: Case) -> str | None:
    leaves_the_range = case.values == "normal"
    if case.extrapolation == "periodic" or (
        leaves_the_range and case.extrapolation != extrapolation
    ):
        return f"has no {case.extrapolation} extrapolation"
    return None


def _inkan_obstacle(setting: Setting) -> str | None:
    case = setting.case
    if case.sam or case.order != 3:
        return "always has a base term" if case.sam else "has only cubic splines"
    return _linear_only(setting) or _same_as("fade", case) or _missing("inkan")


def _torchcurves_obstacle(setting: Setting) -> str | None:
    return _linear_only(setting) or _same_as(None, setting.case) or _missing("torchcurves")


def _backend(name: str) -> Contender:
    return Contender(
        f"kasam-{name}",
        "context",
        lambda layer, setting: OnBackend(layer, name),
        lambda setting: why_unavailable(name, setting.device),
    )


_USUAL = (
    Contender("kasam", "ours", lambda layer, setting: layer),
    Contender(
        "dense-compiled",
        "baseline",
        _compiled_dense,
        lambda setting: None if setting.compile else "torch.compile is off",
        lambda case: 3 * case.num_basis,
        channels_last=True,
    ),
    Contender(
        "dense-eager",
        "baseline",
        lambda layer, setting: to_dense(layer),
        scratch=lambda case: 9 * case.num_basis,
        channels_last=True,
    ),
    Contender(
        "embedding-bag",
        "baseline",
        lambda layer, setting: WithBaseTerm(EmbeddingBag(layer, setting.compile), layer),
        _linear_only,
        lambda case: 16 * (case.order + 1),
    ),
    Contender(
        "inkan",
        "baseline",
        lambda layer, setting: Inkan(layer, setting.compile),
        _inkan_obstacle,
        lambda case: 4 * case.num_basis + 16 * min(case.outputs, 16),
    ),
    Contender(
        "torchcurves",
        "baseline",
        lambda layer, setting: WithBaseTerm(Torchcurves(layer), layer),
        _torchcurves_obstacle,
        lambda case: 3 * (case.order + 1) * (case.outputs + 4),
    ),
    Contender(
        "reference",
        "context",
        lambda layer, setting: OnBackend(layer, "reference"),
        scratch=lambda case: (3 * case.order + 6) * (case.num_basis + case.order),
    ),
    Contender("nn", "context", lambda layer, setting: setting.case.stock_layer(setting.device)),
)
DEFAULT = tuple(contender.name for contender in _USUAL)
QUICK = ("kasam", "dense-eager", "embedding-bag", "nn")
CONTENDERS = {
    contender.name: contender
    for contender in (*_USUAL, *map(_backend, ("cpu", "triton", "cuda", "torch")))
}
