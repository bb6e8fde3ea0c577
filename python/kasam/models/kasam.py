"""The Kolmogorov-Arnold spline additive model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import Device
from kasam.layers.sam import SAM
from kasam_ops.grid import GridRange, whole_number

_INNER_STD = 0.05


class KASAM(nn.Module):
    """y = outer(sigmoid(h)) + residual_scale * sum(h) + g, where h and g are SAMs of x.

    Maps [..., in_features] to [..., out_features] in two kernel calls.

    Args:
        hidden_features: the number of inner functions h; None means 2 * in_features + 1.
        num_basis: the densities of every spline in the model.
        residual_scale: a constant; None means 1 / (hidden_features * in_features).

    The other keywords are `SAM`'s. `grid_range` and `extrapolation` describe x: the outer
    functions always span the sigmoid's range.

    Attributes:
        inner: a `SAM` whose outputs are h and then the direct branch g.
        outer: a `SAM` from the hidden features to the outputs.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        hidden_features: int | None = None,
        num_basis: int | Sequence[int] = (4, 8, 16, 32),
        residual_scale: float | None = None,
        grid_range: GridRange = (0.0, 1.0),
        spline_order: int = 3,
        extrapolation: str = "constant",
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = inputs = whole_number("in_features", in_features, 1)
        self.out_features = outputs = whole_number("out_features", out_features, 1)
        if hidden_features is None:
            hidden_features = 2 * inputs + 1
        self.hidden_features = hidden = whole_number("hidden_features", hidden_features, 1)
        if residual_scale is None:
            residual_scale = 1 / (hidden * inputs)
        if not math.isfinite(residual_scale):
            raise ValueError(f"residual_scale must be finite, got {residual_scale}")
        self.residual_scale = float(residual_scale)

        shared: dict[str, Any] = {
            "num_basis": num_basis,
            "spline_order": spline_order,
            "sparse": sparse,
            "device": device,
            "dtype": dtype,
        }
        self.inner = InnerSAM(
            inputs, hidden, outputs, grid_range=grid_range, extrapolation=extrapolation, **shared
        )
        self.outer = SAM(hidden, outputs, **shared)

    def reset_parameters(self) -> None:
        self.inner.reset_parameters()
        self.outer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        widths = (self.hidden_features, self.out_features)
        hidden, direct = self.inner(x).split_with_sizes(widths, -1)
        skips = direct.add(hidden.sum(-1, keepdim=True), alpha=self.residual_scale)
        return self.outer(hidden.sigmoid()) + skips

    def extra_repr(self) -> str:
        return f"residual_scale={self.residual_scale:g}"


class InnerSAM(SAM):
    """KASAM's first layer. It draws its own hidden weights, since zeros would stay identical."""

    def __init__(self, inputs: int, hidden: int, outputs: int, **keywords: Any) -> None:
        self.hidden_features = hidden
        super().__init__(inputs, hidden + outputs, **keywords)

    def _reset_weights(self) -> None:
        self.spline_weight.normal_(std=_INNER_STD)
        self.spline_weight[..., self.hidden_features :].zero_()
