"""The workloads, and the named suites of them."""

import dataclasses

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.layers.conv import SplineConv1d, SplineConv2d, SplineConv3d
from kasam.layers.linear import SplineLinear
from kasam.layers.sam import SAM
from kasam_ops.grid import make_spec, whole_number

VALUES = ("uniform", "normal", "crowded")
_SPLINE_CONVOLUTIONS = {1: SplineConv1d, 2: SplineConv2d, 3: SplineConv3d}
_STOCK_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclasses.dataclass(frozen=True)
class Case:
    """A `SplineLinear` with its base term and bias, a `SAM`, or with a `size` a convolution.

    Attributes:
        values: how x is drawn. "uniform" fills the range, "normal" leaves it a third of the
            time, and "crowded" puts four values in five at its lower end, like MNIST's pixels.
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
    sam: bool = False
    order: int = 3
    extrapolation: str = "fade"
    values: str = "uniform"
    dtype: torch.dtype = torch.float32
    target: float | None = None

    def __post_init__(self) -> None:
        make_spec(self.order, self.extrapolation, densities=(self.num_basis,))
        for name in ("batch", "inputs", "outputs", "kernel", "stride"):
            whole_number(name, getattr(self, name), 1)
        whole_number("padding", self.padding, 0)
        if self.values not in VALUES:
            raise ValueError(f"values must be one of {VALUES}, got {self.values!r}")
        if len(self.size) > (0 if self.sam else 3):
            raise ValueError(f"a convolution has 1 to 3 axes and SAM none, got size {self.size}")
        for length in self.size:
            whole_number("size", length, max(1, self.kernel - 2 * self.padding))

    @property
    def name(self) -> str:
        inputs, outputs = f"B={self.batch} I={self.inputs}", f"O={self.outputs}"
        if self.size:
            inputs = f"N={self.batch} C={self.inputs} size={'x'.join(map(str, self.size))}"
            outputs += f" kernel={self.kernel} stride={self.stride} padding={self.padding}"
        options = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)
            if field.name in ("order", "extrapolation", "values")
            and getattr(self, field.name) != field.default
        ]
        parts = [inputs, outputs, f"K={self.num_basis}", *options, dtype_name(self.dtype)]
        return ("SAM " if self.sam else "") + " ".join(parts)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.inputs, *self.size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        size = [(each + 2 * self.padding - self.kernel) // self.stride + 1 for each in self.size]
        return (self.batch, self.outputs, *size)

    @property
    def edges(self) -> int:
        """How many spline values a forward pass adds up."""
        return torch.Size(self.output_shape).numel() * self.inputs * self.kernel ** len(self.size)

    def layer(self, device: torch.device) -> SplineLayer:
        """Our layer on the range (-1, 1), with seeded weights that are nowhere zero."""
        spec = make_spec(self.order, self.extrapolation)
        grid: dict = {"spline_order": self.order, "extrapolation": self.extrapolation}
        cells = self.num_basis - spec.overhang
        layer: SplineLayer
        if self.sam:
            layer = SAM(
                self.inputs, self.outputs, num_basis=self.num_basis, grid_range=(-1, 1), **grid
            )
        elif self.size:
            layer = _SPLINE_CONVOLUTIONS[len(self.size)](*self._geometry(), grid_size=cells, **grid)
        else:
            layer = SplineLinear(self.inputs, self.outputs, grid_size=cells, **grid)
        generator = torch.Generator().manual_seed(0)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1, generator)
        return layer.to(device, self.dtype)

    def stock_layer(self, device: torch.device) -> nn.Module:
        """The `nn.Linear` or `nn.ConvNd` of the same shape."""
        if self.size:
            return _STOCK_CONVOLUTIONS[len(self.size)](*self._geometry()).to(device, self.dtype)
        return nn.Linear(self.inputs, self.outputs).to(device, self.dtype)

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """A seeded x, and a gradient for y."""
        generator = torch.Generator(device).manual_seed(1)
        x = torch.empty(self.input_shape, device=device)
        if self.values == "normal":
            x.normal_(generator=generator)
        elif self.values == "crowded":
            x.uniform_(-9, 1, generator=generator).clamp_(min=-1)
        else:
            x.uniform_(-1, 1, generator=generator)
        upstream = torch.randn(self.output_shape, device=device, generator=generator)
        return x.to(self.dtype), upstream.to(self.dtype)

    def _geometry(self) -> tuple[int, int, int, int, int]:
        return self.inputs, self.outputs, self.kernel, self.stride, self.padding


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _in_both_gpu_dtypes(*cases: Case) -> tuple[Case, ...]:
    dtypes = (torch.bfloat16, torch.float32)
    return tuple(dataclasses.replace(case, dtype=dtype) for dtype in dtypes for case in cases)


_CONVOLUTIONS = (
    Case(1024, 1, 16, 8, size=(28, 28), kernel=4, stride=2, target=4),
    Case(64, 32, 32, 8, size=(16, 16), target=1.5),
    Case(64, 16, 32, 32, size=(16, 16), target=5),
)

SUITES = {
    "quick": (
        Case(100, 2, 1, 32),
        Case(2048, 32, 1, 64),
        Case(256, 784, 64, 8),
        Case(256, 128, 128, 32),
    ),
    "cpu": (
        Case(100, 2, 1, 32, target=2.5),
        Case(100, 2, 1, 32, sam=True, extrapolation="constant"),
        Case(16384, 32, 1, 64, target=50),
        Case(4096, 16, 16, 13, target=3),
        Case(1024, 784, 64, 8, target=4),
        Case(1024, 16, 784, 8, target=3),
        Case(1024, 256, 256, 8, target=2.5),
        Case(1024, 256, 256, 32, target=10),
        Case(1024, 128, 128, 256, target=10),
    ),
    # Neighbours of the CPU shapes, in sizes that no vector or tile divides.
    "odd": (
        Case(101, 3, 1, 31, target=2.5),
        Case(16381, 31, 1, 67, target=50),
        Case(16411, 37, 3, 61, target=50),
        Case(4099, 17, 15, 13, target=3),
        Case(1021, 787, 67, 9, target=4),
        Case(1031, 17, 773, 7, target=3),
        Case(1019, 251, 257, 9, target=2.5),
        Case(1021, 263, 251, 31, target=10),
        Case(1033, 127, 131, 251, target=10),
    ),
    "conv": _CONVOLUTIONS,
    "gpu": (
        *_in_both_gpu_dtypes(
            Case(256, 784, 64, 8, target=2),
            Case(8192, 256, 256, 8, target=2),
            Case(8192, 1024, 1024, 8, target=1.2),
            Case(8192, 512, 512, 32, target=2),
            Case(8192, 256, 256, 512, target=5),
            Case(2**20, 64, 1, 64, target=20),
        ),
    ),
    "gpu-conv": _in_both_gpu_dtypes(*(dataclasses.replace(c, target=2) for c in _CONVOLUTIONS)),
}
