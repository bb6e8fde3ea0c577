"""Who races: the one definition that `kasam bench` and benchmarks/ share."""

import copy
import dataclasses
import importlib.util
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kasam.bench.adapters import ByFunction, Inkan, OnBackend, Torchcurves, WithBaseTerm
from kasam.bench.cases import Case
from kasam.bench.dense import to_dense
from kasam.bench.gather import EmbeddingBag, Indexed, to_gather
from kasam.bench.memory import capacity
from kasam.bench.modes import MODES
from kasam.layers.base import SplineLayer
from kasam_ops.backends import why_unavailable
from kasam_ops.spec import compute_dtype

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclasses.dataclass(frozen=True)
class Setting:
    """A case on a device, run in one of `MODES`.

    Attributes:
        compile: False keeps every baseline off `torch.compile`.
        most_scratch: the bytes that a contender may allocate; by default half of the host's.
    """

    case: Case
    device: torch.device
    compile: bool = True
    mode: str = "training"
    most_scratch: int | None = None

    @property
    def compiles_modules(self) -> bool:
        return self.compile and MODES[self.mode].compiles == "module"


@dataclasses.dataclass(frozen=True)
class Contender:
    """One implementation of a case's layer.

    Attributes:
        role: the speed-up is over the fastest "baseline"; "context" is only shown beside them.
        build: its module, from ours.
        obstacle: why it cannot compute a setting, if it cannot.
        scratch: roughly how many numbers a step allocates for each value of x.
        channels_last: whether it is fastest on images in that layout.
        compiled: whether it runs under `torch.compile` where the setting allows.
    """

    name: str
    role: Literal["ours", "baseline", "context"]
    build: Callable[[Any, Setting], nn.Module]
    obstacle: Callable[[Setting], str | None] = lambda setting: None
    scratch: Callable[[Case], int] = lambda case: 0
    channels_last: bool = False
    compiled: bool = False

    def why_not(self, setting: Setting) -> str | None:
        """Why it stays out of this race; None if it takes part."""
        case = setting.case
        numbers = self.scratch(case) * math.prod(case.input_shape)
        needed = numbers * compute_dtype(case.dtype).itemsize
        # CUDA reports a shortage and carries on; a host that runs out kills the process.
        limit = math.inf if setting.device.type == "cuda" else capacity() / 2
        if needed > (setting.most_scratch or limit):
            return self.obstacle(setting) or f"would need about {needed / 2**30:.1f} GiB"
        return self.obstacle(setting)


class Entry:
    """A contender built for a setting. `step` is what is timed."""

    def __init__(
        self, contender: Contender, setting: Setting, ours: nn.Module, x: Tensor, upstream: Tensor
    ) -> None:
        self.module, mode = contender.build(copy.deepcopy(ours), setting), MODES[setting.mode]
        if contender.channels_last and x.dim() in _CHANNELS_LAST:
            layout = _CHANNELS_LAST[x.dim()]
            x, upstream = (each.clone(memory_format=layout) for each in (x, upstream))
        self.x, self.upstream = x.detach().requires_grad_(), upstream
        if contender.compiled and setting.compiles_modules:
            self.module.compile(dynamic=False, fullgraph=True)
        self.step = mode.prepare(self.module, self.x, upstream)
        if contender.compiled and setting.compile and mode.compiles == "step":
            self.step = torch.compile(self.step, dynamic=False, fullgraph=True)

    def forward(self) -> Tensor:
        """The forward pass alone. Call it with gradients off."""
        return self.module(self.x)


def _ours(module: nn.Module, setting: Setting) -> nn.Module:
    if setting.mode == "sparse":
        for layer in module.modules():
            if isinstance(layer, SplineLayer):
                layer.spec = layer.spec._replace(sparse=True)
    if setting.case.functional:
        assert isinstance(module, SplineLayer)
        module = ByFunction(module)
    if setting.mode == "compile":
        module.compile(dynamic=False, fullgraph=True)
    return module


def _embedding_bag(module: nn.Module, setting: Setting) -> nn.Module:
    sparse = setting.mode == "sparse"
    return to_gather(module, lambda layer: EmbeddingBag(layer, setting.compile, sparse))


def _compiler_obstacle(setting: Setting) -> str | None:
    if MODES[setting.mode].compiles == "nothing":
        return "torch.compile has no double backward"
    return None if setting.compile else "torch.compile is off"


def _no_convolution(setting: Setting) -> str | None:
    return "has no convolution" if setting.case.size else None


def _bag_obstacle(setting: Setting) -> str | None:
    if setting.case.model == "activation":
        return "has no activation"
    return (
        _no_convolution(setting) if MODES[setting.mode].first_order else "has only a backward pass"
    )


def _indexing_obstacle(setting: Setting) -> str | None:
    return _no_convolution(setting) if _bag_obstacle(setting) else "embedding-bag takes its place"


def _layer_only(setting: Setting) -> str | None:
    return None if setting.case.model in ("layer", "sam") else "has only linear layers"


def _gathered_outputs(case: Case) -> int:
    """For each value of x. KASAM's hidden layer is the wider one."""
    return {"activation": 1, "kasam": 2 * case.inputs * case.outputs}.get(case.model, case.outputs)


def _missing(package: str) -> str | None:
    found = importlib.util.find_spec(package) is not None
    return None if found else "not installed: pip install inkan torchcurves"


def _same_as(extrapolation: str | None, case: Case) -> str | None:
    leaves_the_range = case.values in ("normal", "outside")
    if case.extrapolation == "periodic" or (
        leaves_the_range and case.extrapolation != extrapolation
    ):
        return f"has no {case.extrapolation} extrapolation"
    return None


def _inkan_obstacle(setting: Setting) -> str | None:
    case = setting.case
    if case.model == "sam" or case.order != 3:
        return "always has a base term" if case.model == "sam" else "has only cubic splines"
    return _package_obstacle(setting, "fade") or _missing("inkan")


def _package_obstacle(setting: Setting, extrapolation: str | None) -> str | None:
    return _layer_only(setting) or _bag_obstacle(setting) or _same_as(extrapolation, setting.case)


def _backend(name: str) -> Contender:
    return Contender(
        f"kasam-{name}",
        "context",
        lambda layer, setting: OnBackend(layer, name),
        lambda setting: why_unavailable(name, setting.device),
    )


_USUAL = (
    Contender("kasam", "ours", _ours),
    Contender(
        "dense-compiled",
        "baseline",
        lambda module, setting: to_dense(module),
        _compiler_obstacle,
        lambda case: 3 * case.num_basis,
        channels_last=True,
        compiled=True,
    ),
    Contender(
        "dense-eager",
        "baseline",
        lambda module, setting: to_dense(module),
        scratch=lambda case: 9 * case.num_basis,
        channels_last=True,
    ),
    Contender(
        "embedding-bag",
        "baseline",
        _embedding_bag,
        _bag_obstacle,
        lambda case: 16 * (case.order + 1),
    ),
    Contender(
        "indexing",
        "baseline",
        lambda module, setting: to_gather(module, Indexed),
        _indexing_obstacle,
        lambda case: 3 * (case.order + 1) * (_gathered_outputs(case) + 4),
        compiled=True,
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
        lambda setting: _package_obstacle(setting, None) or _missing("torchcurves"),
        lambda case: 3 * (case.order + 1) * (case.outputs + 4),
    ),
    Contender(
        "reference",
        "context",
        lambda layer, setting: OnBackend(layer, "reference"),
        scratch=lambda case: (3 * case.order + 6) * (case.num_basis + case.order),
    ),
    Contender(
        "nn",
        "context",
        lambda layer, setting: setting.case.stock_layer(setting.device),
        _layer_only,
    ),
)
DEFAULT = tuple(contender.name for contender in _USUAL)
BASELINES = tuple(contender.name for contender in _USUAL if contender.role == "baseline")
QUICK = ("kasam", "dense-eager", "embedding-bag", "nn")
CONTENDERS = {
    contender.name: contender
    for contender in (
        *_USUAL,
        Contender("kasam-compiled", "context", _ours, _compiler_obstacle, compiled=True),
        *map(_backend, ("cpu", "triton", "cuda", "torch")),
    )
}
