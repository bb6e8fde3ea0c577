"""The back ends, and the choice between them."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Protocol, cast

import torch
from torch import Tensor

from kasam_ops.spec import Call

_MODULES = {
    "cpu": "kasam_ops.backends.cpu",
    "triton": "kasam_ops.backends.triton",
    "cuda": "kasam_ops.backends.cuda",
    "torch": "kasam_ops.backends.portable",
}
BACKENDS = (*_MODULES, "reference")
PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


class Backend(Protocol):
    """A module with the kernels. `kasam_ops.spec` gives the shapes.

    Tensors are checked, not empty, and of any strides (zero too) and any mix of float32,
    bfloat16 and float16, or else all float64. Results are uninitialised, dense and do not
    overlap: a kernel writes all of each. The parameters' gradients are contiguous, unless
    `takes_any_layout`.
    """

    def unavailable(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device`, with the remedy; None if it can."""

    def forward(
        self,
        call: Call,
        bounds: Tensor | None,
        x: Tensor,
        scale: Tensor | None,
        weight: Tensor,
        base: Tensor | None,
        bias: Tensor | None,
        y: Tensor,
    ) -> None:
        """y = bias + sum of scale * (B^(d)(x) weight + silu^(d)(x) base), d = call.derivative."""

    def backward(
        self,
        call: Call,
        bounds: Tensor | None,
        x: Tensor,
        scale: Tensor | None,
        weight: Tensor,
        base: Tensor | None,
        grad: Tensor,
        grad_x: Tensor | None,
        grad_weight: Tensor | None,
        grad_base: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Fills those gradients of sum(y * grad) that are not None.

        `grad_x` is left without the factor `scale`, which makes it the gradient of `scale`
        at the next derivative too.
        """


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's spline ops, and their backward passes, on one back end.

    `name` is "auto", "cpu", "triton", "cuda", "torch" or "reference". An op raises if the
    named back end cannot run it.
    """
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"the back end must be one of {('auto', *BACKENDS)}, got {name!r}")
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Why the named back end cannot run on `device`; None if it can."""
    return None if name == "reference" else _load(name).unavailable(device)


def takes_any_layout(name: str, parameter: Tensor) -> bool:
    """Whether a gradient may have its axes in any order. It loads nothing, so tracing can ask."""
    return parameter.is_cpu and name not in PREFERRED["cuda"]


@functools.cache
def select(name: str, device: torch.device) -> Backend:
    """The kernels for a back end's name, or for "auto"."""
    if name != "auto":
        if reason := why_unavailable(name, device):
            raise RuntimeError(f"the {name!r} back end cannot run on {device}: {reason}")
        return _load(name)
    reasons = []
    for candidate in PREFERRED.get(device.type, ()):
        reason = why_unavailable(candidate, device)
        if reason is None:
            return _with_measured_cuda(device) if candidate == "triton" else _load(candidate)
        reasons.append(reason)
    if reasons:
        warnings.warn(
            f"kasam is using its slower 'torch' back end on {device}: {'; '.join(reasons)}",
            RuntimeWarning,
            stacklevel=2,
        )
    return _load("torch")


def selects_cpu(name: str, device: torch.device) -> bool:
    """Whether `select` gives the C++ kernels, which have more functions than a `Backend`."""
    kernels: object = select(name, device)
    return kernels is sys.modules.get(_MODULES["cpu"])


def _with_measured_cuda(device: torch.device) -> Backend:
    """Triton, except on the shapes for which CUDA was measured to be faster on this card."""
    from kasam_ops.backends import measured

    wins = measured.read_table().get(torch.cuda.get_device_name(device))
    if not wins or why_unavailable("cuda", device):
        return _load("triton")
    return cast(Backend, measured.ByShape(wins, _load("cuda"), _load("triton")))


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))
