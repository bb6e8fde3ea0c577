"""Turns a call and the descriptions of its tensors into what kernels are told."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from kasam_ops.backends.triton.launch import Description
from kasam_ops.backends.triton.layout import Counts, Layout, Signals, Table
from kasam_ops.spec import Call

Maybe = Description | None

# Leaves room for the indices of a last block that is not full.
_MOST_INT32_ELEMENTS = 2**30
_OPERANDS = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float64": tl.float64}


@dataclasses.dataclass(frozen=True)
class Problem:
    """A call before its tiles are chosen."""

    layout: Layout
    signals: Signals
    arithmetic: str  # "half", "tf32", "float32" or "float64"
    lo: float
    hi: float

    def changed(self, **fields: Any) -> "Problem":
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, **fields))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The last arguments of every kernel."""
        return self.lo, self.hi, self.signals, self.layout


def make_problem(
    call: Call,
    allow_tf32: bool,
    bounds: Maybe,
    x: Description,
    scale: Maybe,
    weight: Description,
    y: Description,
    grad_x: Maybe,
    parameters: Sequence[Maybe],
) -> Problem:
    """`parameters` are the weight, base and bias that the kernel reads, or writes gradients for."""
    spec = call.spec
    inputs, *kernel, num_basis, outputs = weight[0]
    samples, _, *size = x[0]
    signals = Signals(
        Counts(samples * math.prod(y[0][2:]), samples * math.prod(size)),
        _filled(size, 3),
        _filled(y[0][2:], 3),
        *(_filled(each[1] if each else (), 5) for each in (x, scale, y, grad_x)),
    )
    present = [each for each in (bounds, x, scale, weight, y, grad_x, *parameters) if each]
    densities = spec.densities or (num_basis,)
    reach = max(signals.all.pixels * len(densities), *map(_reach, present))
    kind = _arithmetic(call, allow_tf32, scale is not None)
    layout = Layout(
        spec.order,
        call.derivative,
        spec.extrapolation,
        densities,
        spec.groups,
        inputs,
        outputs // spec.groups,
        tuple(kernel),
        spec.stride,
        spec.dilation,
        spec.pad_before,
        bounds[1] if bounds else (),
        *_tables(*parameters),
        tl.int32 if reach <= _MOST_INT32_ELEMENTS else tl.int64,
        tl.float64 if kind == "float64" else tl.float32,
        _OPERANDS.get(kind, tl.float32),
        kind == "tf32",
    )
    return Problem(layout, signals, "half" if "16" in kind else kind, spec.lo, spec.hi)


def _arithmetic(call: Call, allow_tf32: bool, scaled: bool) -> str:
    # Bases lie between 0 and 1, but these could leave the range of float16.
    unbounded = scaled or call.derivative > 0 or call.spec.extrapolation == "linear"
    if call.dtype == torch.float32 or (call.dtype == torch.float16 and unbounded):
        return "tf32" if allow_tf32 else "float32"
    return str(call.dtype).removeprefix("torch.")


def _filled(values: Sequence[int], length: int) -> tuple[int, ...]:
    return (*values, *[1] * (length - len(values)))


def _reach(tensor: Description) -> int:
    """A bound on the tensor's indices, strides and offsets."""
    shape, strides = tensor[:2]
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return max(last, math.prod(shape), *strides)


def _tables(weight: Maybe, base: Maybe, bias: Maybe) -> tuple[Table, Table, Table]:
    return (
        Table(_edge(weight[0][:-2], weight[1][:-2]), *weight[1][-2:]) if weight else Table(),
        Table(_edge(base[0][1:], base[1][1:]), 0, base[1][0]) if base else Table(),
        Table(output=bias[1][0]) if bias else Table(),
    )


def _edge(shape: Sequence[int], strides: tuple[int, ...]) -> tuple[int, ...]:
    """One stride if the edges are evenly spaced, which spares the kernel its divisions."""
    even = all(strides[axis - 1] == shape[axis] * strides[axis] for axis in range(1, len(shape)))
    return strides[-1:] if even else strides
