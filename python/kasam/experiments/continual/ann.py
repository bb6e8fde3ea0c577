"""The paper's baseline: KASAM's graph with every weight dense, trainable and random."""

from typing import Any

import torch
from torch import Tensor, nn


class ANN(nn.Module):
    """`units` stands in for the 4 + 8 + 16 + 32 bases of each of KASAM's variables."""

    def __init__(self, inputs: int = 2, hidden: int = 3, units: int = 60) -> None:
        super().__init__()
        self.widths = (hidden, 1)
        self.inner_bases = _dense(inputs, inputs * units, bias=True)
        self.inner = nn.Linear(inputs * units, hidden + 1, bias=False)
        # Two layers in the paper, so each draws from its own Glorot range.
        for branch in self.inner.weight.detach().split_with_sizes(self.widths):
            nn.init.xavier_uniform_(branch)
        self.residual = _dense(hidden, 1)
        self.outer_bases = _dense(hidden, hidden * units, bias=True)
        self.outer = _dense(hidden * units, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden, direct = self.inner(bump(self.inner_bases(x))).split_with_sizes(self.widths, -1)
        outer = self.outer(bump(self.outer_bases(hidden.sigmoid())))
        return outer + self.residual(hidden) + direct


def _dense(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """A layer with Keras's initial values."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class _Bump(torch.autograd.Function):
    """The paper's S(x) = (p^3 - 4 q^3) / 6, for p = relu(2 - |x - 2|) and q = relu(p - 1)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # Few temporaries: allocating them costs more than the arithmetic.
        to_peak = 2 - x
        p = to_peak.abs().neg_().add_(2).relu_()
        q = (p - 1).relu_()
        slope = (p * p).addcmul_(q, q, value=-4).copysign_(to_peak).mul_(0.5)
        ctx.save_for_backward(slope)
        return p.pow_(3).sub_(q.pow_(3), alpha=4).mul_(1 / 6)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


bump = _Bump.apply
