"""The problem that each entry of the tile table is chosen on, and compiled for in the tests."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kasam_ops.backends.triton import launch, plan
from kasam_ops.backends.triton.tiles import Card
from kasam_ops.spec import Call, Spec

_DTYPES = {"half": torch.bfloat16, "float64": torch.float64}
# Rows, inputs, outputs and bases, for each path's large tiles and for its small one.
_SHAPES = {
    "dot": ((8192, 1024, 1024, 8), (128, 64, 64, 8)),
    "gather": ((8192, 256, 256, 512), (64, 16, 64, 512)),
    "runs": ((8192, 256, 256, 512), (8192, 2, 64, 256)),
    "few": ((2**20, 64, 1, 64), (256, 64, 1, 64)),
    "histogram": ((2**20, 64, 1, 64), (256, 64, 1, 64)),
}


class Workload(NamedTuple):
    """One pass of a cubic layer with a base term and a bias."""

    result: str  # "forward", or the gradient: "input" or "weight"
    rows: int
    inputs: int
    outputs: int
    num_basis: int
    arithmetic: str

    def operands(self, device: torch.device | str) -> tuple[Call, list[Any]]:
        """The arguments of `Backend.forward` or `Backend.backward`."""
        dtype = _DTYPES.get(self.arithmetic, torch.float32)

        def draw(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1)

        bounds = torch.ones(2, self.inputs, dtype=torch.float64, device=device)
        bounds[0] = -1
        x, y = draw(self.rows, self.inputs), draw(self.rows, self.outputs)
        weight = draw(self.inputs, self.num_basis, self.outputs)
        base, bias = draw(self.outputs, self.inputs), draw(self.outputs)
        rests: dict[str, list[Tensor | None]] = {
            "forward": [bias, y],
            "input": [y, torch.empty_like(x), None, None, None],
            "weight": [y, None, *map(torch.empty_like, (weight, base, bias))],
        }
        return Call(Spec(), 0, "triton", dtype), [
            bounds,
            x,
            None,
            weight,
            base,
            *rests[self.result],
        ]

    def prepare(self, card: Card, device: torch.device | str) -> Callable[[], None]:
        """A function that runs the pass as `card` would."""
        call, tensors = self.operands(device)
        planner = plan.forward if self.result == "forward" else plan.backward
        run = planner(card, call, self.arithmetic == "tf32", *launch.describe(tensors))
        return functools.partial(run, *tensors)


def for_entry(entry: str) -> Workload:
    """The workload for a tile's name, such as "dot_forward.half"."""
    kernel, arithmetic = entry.split(".")
    path, result = kernel.split("_")
    if arithmetic != "small":
        return Workload(result, *_SHAPES[path][0], arithmetic)
    # Few problems are large enough to sort and yet small: that tile mostly serves float64.
    return Workload(result, *_SHAPES[path][1], "float64" if path == "runs" else "float32")
