"""Convolutions whose taps are splines."""

from collections.abc import Callable
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.layers.base import BaseActivation, Device, SplineLayer, with_grid_size
from kasam.layers.initialization import initialize_edges
from kasam_ops import contraction
from kasam_ops.checks import check_convolution_input
from kasam_ops.grid import GridRange, PerAxis, make_spec, per_axis, whole_number, with_convolution

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class SplineConv(SplineLayer):
    """The base class of `SplineConv1d`, `SplineConv2d` and `SplineConv3d`.

    The arguments are `nn.ConvNd`'s, and then `SplineLinear`'s keywords. A zero-padded position
    adds nothing. A per-feature `grid_range` has one value for each input channel.

    Attributes:
        spline_weight: [in_channels / groups, *kernel_size, K, out_channels].
        base_weight: [out_channels, in_channels / groups, *kernel_size].
        bias: [out_channels].
    """

    axes: ClassVar[int]
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid_size: int = 5,
        grid_range: GridRange = (-1.0, 1.0),
        spline_order: int = 3,
        extrapolation: str = "fade",
        base_activation: BaseActivation = nn.SiLU,
    ) -> None:
        channels = whole_number("in_channels", in_channels, 1)
        outputs = whole_number("out_channels", out_channels, 1)
        kernel = per_axis("kernel_size", kernel_size, self.axes, 1)
        spec = with_grid_size(make_spec(spline_order, extrapolation, groups=groups), grid_size)
        spec = with_convolution(spec, kernel, stride, padding, dilation)
        if channels % spec.groups or outputs % spec.groups:
            raise ValueError(
                f"groups must divide in_channels and out_channels, got {groups} groups for "
                f"{channels} and {outputs}"
            )
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        before, after = spec.pad_before, spec.pad_after
        if padding_mode != "zeros":
            spec = with_convolution(spec, kernel, stride, 0, dilation)

        inputs = channels // spec.groups
        shapes = (inputs, *kernel, spec.densities[0], outputs), (outputs, inputs, *kernel)
        super().__init__(spec, channels, grid_range, *shapes, base_activation, device, dtype)
        self.in_channels, self.out_channels, self.kernel_size = channels, outputs, kernel
        self.stride, self.dilation, self.groups = spec.stride, spec.dilation, spec.groups
        self.padding = padding if isinstance(padding, str) else before
        self.padding_mode = padding_mode
        self._pads = [pad for pair in zip(before[::-1], after[::-1], strict=True) for pad in pair]
        self.register_parameter(
            "bias", nn.Parameter(self.spline_weight.new_empty(outputs)) if bias else None
        )
        self.reset_parameters()

    def _reset_weights(self) -> None:
        initialize_edges(self, self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        shape = self.spline_weight.shape

        def keeping_the_weights_layout(tensor: Tensor) -> Tensor:
            if tensor.shape != shape:
                return fn(tensor)
            # `.to(memory_format=...)` takes any tensor with 4 or 5 axes for an nn.ConvNd weight.
            return fn(tensor.detach()[None, None])[0, 0].detach()

        return super()._apply(keeping_the_weights_layout, recurse)

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            check_convolution_input(x, self.axes)
            x, padding = F.pad(x, self._pads, self.padding_mode), (0,) * self.axes
        weight, base, activated = self._operands(x)
        fused = base if activated is None else None
        y = contraction.convolution(self.spec, self.grid, x, weight, fused, self.bias)
        if activated is None or base is None:
            return y
        geometry = (self.stride, padding, self.dilation, self.groups)
        return y + _CONVOLUTIONS[self.axes](activated, base, None, *geometry)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        geometry = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {geometry}, bias={self.bias is not None}, {self._grid_repr()}"


class SplineConv1d(SplineConv):
    """`SplineConv` over [N, C, L] or [C, L]."""

    axes = 1


class SplineConv2d(SplineConv):
    """`SplineConv` over [N, C, H, W] or [C, H, W]: the KARA paper's SILA layer."""

    axes = 2


class SplineConv3d(SplineConv):
    """`SplineConv` over [N, C, D, H, W] or [C, D, H, W]."""

    axes = 3
