"""What every spline layer shares: its grid, its spec and its optional base term."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from kasam_ops.checks import DTYPES
from kasam_ops.grid import GridRange, bounds_dtype, check_bounds, make_bounds, whole_number
from kasam_ops.spec import EXTRAPOLATIONS, MAX_BASIS, Spec

BaseActivation = type[nn.Module] | Callable[[Tensor], Tensor] | None
Device = torch.device | str | int | None


class SplineLayer(nn.Module):
    """The base class of the layers.

    Attributes:
        spline_weight: the coefficients, with the bases along `basis_axis`.
        grid: [2, features], each input feature's lo and hi. It stays float64 through `.half()`
            and `.to(dtype)`.
        grid_layout: the order, the extrapolation's index and each density's number of bases, so
            that a checkpoint says what its coefficients mean.
        spec: the same, and any convolution geometry, in the form that the ops take.
    """

    basis_axis = -2
    spline_weight: Tensor
    base_weight: Tensor | None
    base_activation: Callable[[Tensor], Tensor] | None
    grid: Tensor
    grid_layout: Tensor

    def __init__(
        self,
        spec: Spec,
        features: int,
        grid_range: GridRange,
        spline_shape: Sequence[int],
        base_shape: Sequence[int],
        base_activation: BaseActivation,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {DTYPES}, got {dtype}")
        if base_activation is not None and not callable(base_activation):
            raise TypeError(
                "base_activation must be a module class, a callable or None, "
                f"got {base_activation!r}"
            )
        self.spec = spec
        # Lists, not tensors, so that `reset_parameters` has them after `to_empty`.
        self._initial_bounds = make_bounds(grid_range, features, torch.device("cpu")).tolist()

        self.spline_weight = nn.Parameter(torch.empty(spline_shape, device=device, dtype=dtype))
        if base_activation is None:
            self.base_activation = None
            self.register_parameter("base_weight", None)
        else:
            is_class = isinstance(base_activation, type)
            self.base_activation = base_activation() if is_class else base_activation  # type: ignore[call-arg, assignment]
            self.base_weight = nn.Parameter(torch.empty(base_shape, device=device, dtype=dtype))
        device = self.spline_weight.device
        if isinstance(base_activation, type) and isinstance(self.base_activation, nn.Module):
            self.base_activation.to(device=device, dtype=dtype)
        grid = torch.empty(2, features, device=device, dtype=bounds_dtype(device))
        self.register_buffer("grid", grid)
        layout = torch.empty(len(self._layout()), device=device, dtype=torch.int64)
        self.register_buffer("grid_layout", layout)

    @property
    def spline_order(self) -> int:
        return self.spec.order

    @property
    def extrapolation(self) -> str:
        return self.spec.extrapolation

    @property
    def num_basis(self) -> int | tuple[int, ...]:
        """K, or each density's share of it."""
        densities = self.spec.densities
        return densities[0] if len(densities) == 1 else densities

    @property
    def grid_size(self) -> int | tuple[int, ...]:
        """The number of cells, or each density's."""
        cells = tuple(density - self.spec.overhang for density in self.spec.densities)
        return cells[0] if len(cells) == 1 else cells

    @property
    def grid_range(self) -> tuple[Tensor, Tensor]:
        """Each input feature's lo and hi."""
        return self.grid[0], self.grid[1]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Restores the range that the layer was built with, and draws new weights."""
        self.grid.copy_(torch.tensor(self._initial_bounds, dtype=self.grid.dtype, device="cpu"))
        self.grid_layout.copy_(torch.tensor(self._layout(), device="cpu"))
        self._reset_weights()

    def _reset_weights(self) -> None:
        raise NotImplementedError

    def _layout(self) -> list[int]:
        spec = self.spec
        return [spec.order, EXTRAPOLATIONS.index(spec.extrapolation), *spec.densities]

    def _split_base(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The base weight if the kernels can fuse the base term, or else the activated x."""
        activation = self.base_activation
        if activation is None:
            return None, None
        if type(activation) is nn.SiLU or activation is nn.functional.silu:
            return self.base_weight, None
        return None, activation(x.clone() if getattr(activation, "inplace", False) else x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {name: self._buffers[name] for name in ("grid", "grid_layout")}

        def keeping_the_grid_exact(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in exact.values()):
                return fn(tensor)
            # An empty float32 probe shows where `fn` moves tensors: not every device has float64.
            device = fn(tensor.new_empty(0, dtype=torch.float32)).device
            dtype = bounds_dtype(device) if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.to(dtype)
            moved = fn(tensor)
            return moved if moved.dtype == dtype else tensor.to(device)

        return super()._apply(keeping_the_grid_exact, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            self._check_saved_grid(
                state_dict.get(f"{prefix}grid"), state_dict.get(f"{prefix}grid_layout")
            )
        except ValueError as error:
            error_msgs.append(f"{prefix}grid: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _check_saved_grid(self, grid: Tensor | None, layout: Tensor | None) -> None:
        if grid is not None and grid.shape == self.grid.shape and not grid.is_meta:
            check_bounds(grid.cpu())
        if layout is not None and not layout.is_meta and layout.tolist() != self._layout():
            saved, own = _describe([int(each) for each in layout]), _describe(self._layout())
            raise ValueError(f"the checkpoint has {saved}, but this layer has {own}")

    def _grid_repr(self, size: str = "grid_size") -> str:
        text = f"{size}={getattr(self, size)}, spline_order={self.spline_order}"
        text += f", extrapolation={self.extrapolation!r}"
        return text + (", sparse=True" if self.spec.sparse else "")


def _describe(layout: list[int]) -> str:
    order, extrapolation, *densities = layout
    return (
        f"spline_order={order}, extrapolation={EXTRAPOLATIONS[extrapolation]!r} "
        f"and num_basis={tuple(densities)}"
    )


def with_grid_size(spec: Spec, grid_size: int) -> Spec:
    """`spec` with one density of `grid_size` cells."""
    cells = whole_number("grid_size", grid_size, 1, MAX_BASIS - spec.overhang)
    return spec._replace(densities=(cells + spec.overhang,))


def initialize_edges(layer: SplineLayer, bias: Tensor | None) -> None:
    """Draws a linear or convolution layer's weights so that signals keep their size in depth."""
    weight, spec = layer.spline_weight, layer.spec
    unit = 1 / math.sqrt(max(1, math.prod(weight.shape[:-2])))
    # Noise that shrinks with the cells keeps the initial slopes small on any grid.
    noise = unit * 0.5 / spec.levels(weight.shape[-2])[0].cells
    weight.uniform_(-noise, noise)
    if layer.base_weight is not None:
        # Twice the usual gain, since SiLU has a slope of a half near zero.
        layer.base_weight.uniform_(-2.5 * unit, 2.5 * unit)
    else:
        slopes = torch.empty_like(weight[..., :1, :]).uniform_(-1.5 * unit, 1.5 * unit)
        weight.addcmul_(slopes, ramp(spec).to(weight).unsqueeze(-1))
    if bias is not None:
        bias.zero_()


def ramp(spec: Spec) -> Tensor:
    """Coefficients of a line from -1 to 1 across the range; of a sine, for a periodic spline."""
    (level,) = spec.levels(sum(spec.densities))
    centres = torch.arange(level.num_basis, dtype=torch.float64, device="cpu")
    line = (centres - (spec.order - 1) / 2) * (2 / level.cells) - 1
    return torch.sin(math.pi * line) / math.pi if spec.extrapolation == "periodic" else line
