"""What every spline layer shares: its grid, its spec and its optional base term."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from kasam.layers import masking
from kasam.layers.resizing import resize
from kasam_ops.checks import DTYPES
from kasam_ops.grid import GridRange, bounds_dtype, check_bounds, make_bounds, whole_number
from kasam_ops.spec import EXTRAPOLATIONS, MAX_BASIS, Spec
from kasam_ops.torch_internals import are_plain, quick_attribute

BaseActivation = type[nn.Module] | Callable[[Tensor], Tensor] | None
Device = torch.device | str | int | None
Shape = tuple[int, ...]

_SHAPING_STATE = (
    "grid",
    "grid_layout",
    "spline_weight",
    "base_weight",
    "bias",
    "edge_mask",
    "built_size",
)


class SplineLayer(nn.Module):
    """The base class of the layers.

    Attributes:
        spline_weight: the coefficients, with the bases along `basis_axis`.
        grid: [2, features], each input feature's lo and hi. It stays float64 through `.half()`
            and `.to(dtype)`.
        grid_layout: the order, the extrapolation's index and each density's number of bases, so
            that a checkpoint says what its coefficients mean.
        spec: the same, and any convolution geometry, in the form that the ops take.
        edge_mask: None, or after `kasam.prune` whether each edge is kept; shaped like
            `spline_weight` without its axis of bases.
        built_size: None, or after `kasam.prune` has removed units, the numbers of inputs and
            outputs that the layer was built with.
    """

    basis_axis = -2
    spline_weight: Tensor = quick_attribute("parameters", "spline_weight")
    base_weight: Tensor | None = quick_attribute("parameters", "base_weight")
    base_activation: Callable[[Tensor], Tensor] | None = quick_attribute(
        "modules", "base_activation"
    )
    grid: Tensor = quick_attribute("buffers", "grid")
    grid_layout: Tensor
    edge_mask: Tensor | None
    built_size: Tensor | None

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
        self.register_buffer("edge_mask", None)
        self.register_buffer("built_size", None)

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
        """Restores the range that the layer was built with, and draws new, unpruned weights."""
        self.edge_mask = None
        self._reset_grid()
        with _mixing_with_shards(self.spline_weight):
            self._reset_weights()

    def _reset_grid(self) -> None:
        self.grid.copy_(torch.tensor(self._initial_bounds, dtype=self.grid.dtype, device="cpu"))
        self._set_densities(self.spec.densities)

    def _reset_weights(self) -> None:
        raise NotImplementedError

    def _layout(self) -> list[int]:
        spec = self.spec
        return [spec.order, EXTRAPOLATIONS.index(spec.extrapolation), *spec.densities]

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The spline weight, the base weight, and the activated x unless the kernels fuse it."""
        activation = self.base_activation
        if self._buffers["edge_mask"] is None:
            weight, base = self.spline_weight, None if activation is None else self.base_weight
        else:
            weight, *rest = masking.operands(self)
            base = rest[0] if rest else None
        if activation is None or type(activation) is nn.SiLU or activation is nn.functional.silu:
            return weight, base, None
        return weight, base, activation(x.clone() if getattr(activation, "inplace", False) else x)

    def masked_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight of a pruned layer, with `edge_mask` shaped to broadcast against it."""
        mask, base = self.edge_mask, self.base_weight
        if mask is None:
            return []
        pairs = [(self.spline_weight, mask.unsqueeze(self.basis_axis))]
        return pairs if base is None else [*pairs, (base, mask.movedim(-1, 0))]

    @torch.no_grad()
    def set_edge_mask(self, mask: Tensor | None) -> None:
        """Zeroes the edges where `mask` is False and keeps them at zero; None frees them all."""
        expected = _without_bases(self.spline_weight.shape, self.basis_axis)
        if mask is not None and (mask.dtype != torch.bool or mask.shape != expected):
            raise ValueError(
                f"the mask must be boolean with shape {expected}, "
                f"got {mask.dtype} with shape {tuple(mask.shape)}"
            )
        self.edge_mask = None if mask is None else mask.to(self.grid.device, copy=True).contiguous()
        for weight, kept in self.masked_weights():
            weight.masked_fill_(~kept, 0)
            if weight.is_leaf and weight.grad is not None:
                weight.grad = masking.masked(weight.grad, kept)
            masking.watch(self)

    @torch.no_grad()
    def _set_densities(self, densities: Sequence[int]) -> None:
        """Changes what the coefficients mean. The caller resizes them."""
        self.spec = self.spec._replace(densities=tuple(densities))
        self.grid_layout.copy_(torch.tensor(self._layout(), device="cpu"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.edge_mask is not None:
            masking.watch(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = [self._buffers[name] for name in ("grid", "grid_layout", "edge_mask", "built_size")]

        def keeping_the_grid_exact(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in exact):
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
        saved = {name: state_dict.get(prefix + name) for name in _SHAPING_STATE}
        try:
            self._make_room({name: each for name, each in saved.items() if each is not None})
        except ValueError as error:
            error_msgs.append(f"{prefix}grid: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if self.edge_mask is not None:
            masking.watch(self)

    def _make_room(self, saved: dict[str, Tensor]) -> None:
        """Checks a checkpoint, and takes on the sizes that refining or pruning gave it."""
        grid, layout, weight = (saved.get(name) for name in _SHAPING_STATE[:3])
        if grid is not None and grid.dim() == 2 and len(grid) == 2 and not grid.is_meta:
            check_bounds(grid.cpu())
        own = self._layout()
        theirs = own if layout is None or layout.is_meta else [int(each) for each in layout]
        mismatch = f"the checkpoint has {_describe(theirs)}, but this layer has {_describe(own)}"
        whole = grid is not None and weight is not None and "spline_weight" in self._parameters
        if theirs != own and not (whole and theirs[:2] == own[:2] and len(theirs) == len(own)):
            raise ValueError(mismatch)
        shapes = self._shapes_to_load(saved, sum(theirs[2:]))
        if any(name in saved and saved[name].shape != shape for name, shape in shapes.items()):
            if theirs != own:
                raise ValueError(f"{mismatch}, and their other sizes differ too")
            return  # torch reports the sizes
        if whole and grid is not None:
            stale = [name for name, shape in shapes.items() if getattr(self, name).shape != shape]
            if stale and (set(stale) - set(saved) or not are_plain((self.spline_weight,))):
                raise ValueError(f"resizing {stale} takes all of them, and a layer not yet sharded")
            for name in stale:
                resize(getattr(self, name), getattr(self, name).new_zeros(shapes[name]))
            self._set_densities(theirs[2:])
            if stale:
                self._note_size(grid)
        # A checkpoint with weights and no mask is of an unpruned layer.
        if weight is not None or "edge_mask" in saved:
            self.built_size = self.grid_layout.new_zeros(2) if "built_size" in saved else None
            self.edge_mask = None
            if "edge_mask" in saved:
                edges = _without_bases(shapes["spline_weight"], self.basis_axis)
                self.edge_mask = self.grid.new_ones(edges, dtype=torch.bool)

    def _shapes_to_load(self, saved: dict[str, Tensor], num_basis: int) -> dict[str, Shape]:
        """The shapes that this layer's tensors must have in a checkpoint with `num_basis`."""
        shape = list(self.spline_weight.shape)
        shape[self.basis_axis] = num_basis
        others = {name: getattr(self, name, None) for name in ("grid", "base_weight", "bias")}
        shapes = {name: tuple(each.shape) for name, each in others.items() if each is not None}
        return {**shapes, "spline_weight": tuple(shape)}

    def _note_size(self, grid: Tensor) -> None:
        """Updates whatever follows from the tensors' shapes, after they were resized."""

    def _grid_repr(self, size: str = "grid_size") -> str:
        text = f"{size}={getattr(self, size)}, spline_order={self.spline_order}"
        text += f", extrapolation={self.extrapolation!r}"
        return text + (", sparse=True" if self.spec.sparse else "")


def _without_bases(shape: Sequence[int], basis_axis: int) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis != basis_axis % len(shape))


def _describe(layout: list[int]) -> str:
    order, extrapolation, *densities = layout
    return (
        f"spline_order={order}, extrapolation={EXTRAPOLATIONS[extrapolation]!r} "
        f"and num_basis={tuple(densities)}"
    )


def _mixing_with_shards(weight: Tensor) -> contextlib.AbstractContextManager[None]:
    """Lets plain tensors meet a weight that FSDP has sharded."""
    if not hasattr(weight, "device_mesh"):
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication  # slow to import

    return implicit_replication()


def with_grid_size(spec: Spec, grid_size: int) -> Spec:
    """`spec` with one density of `grid_size` cells."""
    cells = whole_number("grid_size", grid_size, 1, MAX_BASIS - spec.overhang)
    return spec._replace(densities=(cells + spec.overhang,))
