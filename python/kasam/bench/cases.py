"""A workload: a model, its shape and its input."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.activation import SplineActivation
from kasam.layers.conv import SplineConv1d, SplineConv2d, SplineConv3d
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam.models.kara import KARA
from kasam.models.kasam import KASAM
from kasam_ops.grid import make_spec, whole_number

MODELS = ("layer", "sam", "activation", "kasam", "kara")
VALUES = ("uniform", "normal", "crowded", "one-cell", "outside")
LAYOUTS = ("contiguous", "transposed", "strided")
_TITLES = {"layer": "", "sam": "SAM", "activation": "activation", "kasam": "KASAM", "kara": "KARA"}
_OPTIONS = ("groups", "order", "extrapolation", "values", "layout")
_SPLINE_CONVOLUTIONS = {1: SplineConv1d, 2: SplineConv2d, 3: SplineConv3d}
_STOCK_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclasses.dataclass(frozen=True)
class Case:
    """One model on one input.

    Attributes:
        model: "layer" is a `SplineLinear` with its base term and bias, or with a `size` a
            convolution. An "activation" has as many outputs as inputs. "kara" takes images of
            `inputs` channels, and its code has `outputs` dimensions.
        functional: call the layer's function from `kasam_ops` in place of its module.
        values: how x is drawn. "uniform" fills the range, "normal" leaves it a third of the
            time, and "outside" nine times in ten. "crowded" puts four values in five at its lower
            end, like MNIST's pixels, and "one-cell" all of them near one point.
        layout: a "transposed" x has its features first, or its channels last; a "strided" one
            skips every other element.
        target: the speed-up over the fastest baseline that the project aims at.
    """

    batch: int
    inputs: int
    outputs: int
    num_basis: int
    size: tuple[int, ...] = ()
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    groups: int = 1
    model: str = "layer"
    functional: bool = False
    order: int = 3
    extrapolation: str = "fade"
    values: str = "uniform"
    layout: str = "contiguous"
    dtype: torch.dtype = torch.float32
    target: float | None = None

    def __post_init__(self) -> None:
        make_spec(self.order, self.extrapolation, densities=(self.num_basis,))
        for name in ("batch", "inputs", "outputs", "kernel", "stride", "groups"):
            whole_number(name, getattr(self, name), 1)
        whole_number("padding", self.padding, 0)
        for name, choices in (("model", MODELS), ("values", VALUES), ("layout", LAYOUTS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        axes = {"layer": (0, 1, 2, 3), "kara": (2,)}.get(self.model, (0,))
        if len(self.size) not in axes:
            counts = " or ".join(map(str, axes))
            raise ValueError(f"the size of {self.model!r} has {counts} axes, got {self.size}")
        for length in self.size:
            whole_number("size", length, max(1, self.kernel - 2 * self.padding))
        if self.model == "activation" and self.inputs != self.outputs:
            raise ValueError(f"an activation has {self.inputs} outputs, got {self.outputs}")
        if self.model == "kara" and self.extrapolation != "fade":
            raise ValueError(f"KARA's splines fade, got extrapolation {self.extrapolation!r}")

    @property
    def convolves(self) -> bool:
        return self.model == "layer" and bool(self.size)

    @property
    def name(self) -> str:
        inputs, outputs = f"B={self.batch} I={self.inputs}", f"O={self.outputs}"
        if self.size:
            inputs = f"N={self.batch} C={self.inputs} size={'x'.join(map(str, self.size))}"
        if self.convolves:
            outputs += f" kernel={self.kernel} stride={self.stride} padding={self.padding}"
        options = [
            f"{name}={value}"
            for name in _OPTIONS
            if (value := getattr(self, name)) != getattr(Case, name)
        ]
        title = [_TITLES[self.model], "function" * self.functional]
        parts = [*title, inputs, outputs, f"K={self.num_basis}", *options, dtype_name(self.dtype)]
        return " ".join(filter(None, parts))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.inputs, *self.size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.model == "kara":
            return self.input_shape
        size = [(each + 2 * self.padding - self.kernel) // self.stride + 1 for each in self.size]
        return (self.batch, self.outputs, *size)

    @property
    def edges(self) -> int:
        """How many spline values the forward pass of a linear layer or a convolution adds up."""
        fan_in = self.inputs // self.groups * self.kernel ** len(self.size)
        return torch.Size(self.output_shape).numel() * fan_in

    def module(self, device: torch.device) -> nn.Module:
        """Our model, with seeded weights that are nowhere zero."""
        with torch.device(device):
            module = self._build()
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        for parameter in module.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1, generator)
        return module.to(self.dtype)

    def _build(self) -> nn.Module:
        grid: dict[str, Any] = {"spline_order": self.order, "extrapolation": self.extrapolation}
        if self.model in ("sam", "kasam"):
            kind = SAM if self.model == "sam" else KASAM
            grid |= {"num_basis": self.num_basis, "grid_range": (-1, 1)}
            return kind(self.inputs, self.outputs, **grid)
        grid["grid_size"] = self.num_basis - make_spec(self.order, self.extrapolation).overhang
        if self.model == "kara":
            del grid["extrapolation"]
            return KARA(self.input_shape[1:], self.outputs, **grid)
        if self.model == "activation":
            # The function has no base term.
            base = None if self.functional else nn.SiLU
            return SplineActivation(self.inputs, base_activation=base, **grid)
        if self.size:
            convolution = _SPLINE_CONVOLUTIONS[len(self.size)]
            return convolution(*self._geometry(), groups=self.groups, **grid)
        return SplineLinear(self.inputs, self.outputs, **grid)

    def stock_layer(self, device: torch.device) -> nn.Module:
        """The `nn.Linear` or `nn.ConvNd` of the same shape."""
        if self.size:
            convolution = _STOCK_CONVOLUTIONS[len(self.size)]
            return convolution(*self._geometry(), groups=self.groups).to(device, self.dtype)
        return nn.Linear(self.inputs, self.outputs).to(device, self.dtype)

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """A seeded x, and a gradient for y."""
        generator = torch.Generator(device).manual_seed(1)
        x = torch.empty(self.input_shape, device=device)
        if self.values == "normal":
            x.normal_(generator=generator)
        else:
            ends = {"crowded": (-9, 1), "one-cell": (0.3001, 0.3002), "outside": (-10, 10)}
            x.uniform_(*ends.get(self.values, (-1, 1)), generator=generator)
        if self.values == "crowded":
            x.clamp_(min=-1)
        if self.model == "kara":
            x = (x + 1) / 2  # the range of its pixels
        upstream = torch.randn(self.output_shape, device=device, generator=generator)
        return self._laid_out(x.to(self.dtype)), upstream.to(self.dtype)

    def _laid_out(self, x: Tensor) -> Tensor:
        if self.layout == "strided":
            return torch.stack([x, x], -1)[..., 0]
        if self.layout == "transposed":
            axis = -1 if self.size else 0
            return x.movedim(1, axis).contiguous().movedim(axis, 1)
        return x

    def _geometry(self) -> tuple[int, int, int, int, int]:
        return self.inputs, self.outputs, self.kernel, self.stride, self.padding


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
