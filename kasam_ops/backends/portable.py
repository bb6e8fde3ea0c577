"""The "torch" back end: the local basis in stock operators, a bounded chunk of rows at a time.

`evaluate` and `gradients` are differentiable in every mode, so they also serve forward-mode AD
and export.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam_ops import local_basis
from kasam_ops.spec import Call, Gradients, Wanted, compute_dtype
from kasam_ops.torch_internals import is_jit_tracing

_CHUNK_ELEMENTS = 2**21


class _Layout:
    """Views a contraction as [groups, rows, edges] values that pick rows of a weight table.

    A row is an output position of a sample, and an edge is a channel's kernel tap.
    """

    def __init__(self, call: Call, bounds: Tensor | None, x: Tensor, weight: Tensor) -> None:
        self.spec, self.dtype = call.spec, compute_dtype(x.dtype)
        self.groups = call.spec.groups
        self.inputs, *self.kernel, self.num_basis, outputs = weight.shape
        self.edges = self.inputs * math.prod(self.kernel)
        self.outputs = outputs // self.groups
        self.size = list(x.shape[2:])
        self.output_size = call.spec.output_size(self.size, self.kernel)
        self.ends = local_basis.range_ends(call.spec, bounds, x)
        self.pixels = self._window_pixels(x.device) if self.kernel else None
        self.levels = call.spec.levels(self.num_basis)
        taps = len(self.levels) * (call.spec.order + 1)
        # Spread the taps over K for a matmul, or gather O weights a tap: whichever is smaller.
        self.spreads = self.num_basis <= taps * self.outputs
        self.width = max(min(self.num_basis, taps * self.outputs), 4 * taps)

    def chunks(self, x: Tensor) -> list[slice]:
        if torch.compiler.is_compiling() or is_jit_tracing() or not isinstance(x.shape[0], int):
            return [slice(None)]  # a loop would fix the graph's batch size
        per_sample = self.groups * self.edges * self.width * math.prod(self.output_size)
        step = max(1, _CHUNK_ELEMENTS // max(1, per_sample))
        return [slice(start, start + step) for start in range(0, max(1, x.shape[0]), step)]

    def table(self, weight: Tensor) -> Tensor:
        """[I, *kernel, K, O] -> [groups, edges * K, outputs]."""
        shape = (self.edges * self.num_basis, self.groups, self.outputs)
        # Otherwise `gather` widens only the rows in use; autograd would sum into a narrow table.
        if self.spreads or torch.is_grad_enabled():
            weight = weight.to(self.dtype)
        return weight.reshape(shape).transpose(0, 1)

    def base_table(self, base: Tensor) -> Tensor:
        """[O, I, *kernel] -> [groups, edges, outputs]."""
        return base.to(self.dtype).reshape(self.groups, self.outputs, self.edges).transpose(1, 2)

    def taps(self, x: Tensor, derivative: int) -> tuple[Tensor, Tensor]:
        """Table rows and their factors for x [N, *size, C], each [groups, rows, edges, taps]."""
        found = [
            local_basis.taps(self.spec, level, derivative, x, *self.ends) for level in self.levels
        ]
        rows, values = (
            self.windows(torch.cat(parts, dim=-1)) for parts in zip(*found, strict=True)
        )
        first_rows = torch.arange(self.edges, device=x.device) * self.num_basis
        return rows + first_rows.unsqueeze(-1), values

    def silu(self, x: Tensor, derivative: int) -> Tensor:
        return self.windows(local_basis.silu(x, derivative).unsqueeze(-1)).squeeze(-1)

    def windows(self, values: Tensor) -> Tensor:
        """[N, *size, C, T] -> [groups, rows, edges, T], with zeros for the padding."""
        if self.pixels is not None:
            padded = F.pad(values.flatten(1, -3), (0, 0, 0, 0, 0, 1))
            values = padded[:, self.pixels].transpose(2, 3).flatten(0, 1).flatten(1, 2)
        # The TorchScript ONNX exporter fixes the batch size at an `unflatten`.
        shape = (values.shape[0], self.groups, self.edges, values.shape[2])
        return values.reshape(shape).transpose(0, 1)

    def sum_windows(self, values: Tensor, samples: int) -> Tensor:
        """The transpose of `windows`: [groups, rows, edges] -> [N, C, *size]."""
        values = values.transpose(0, 1).flatten(1)
        if self.pixels is None:
            return values
        channels, (positions, taps) = self.groups * self.inputs, self.pixels.shape
        values = values.reshape(samples, positions, channels, taps).transpose(1, 2).flatten(2)
        total = values.new_zeros(samples, channels, math.prod(self.size) + 1)
        return total.index_add(2, self.pixels.flatten(), values)[..., :-1].unflatten(2, self.size)

    def spread(self, rows: Tensor, values: Tensor) -> Tensor:
        """Each row's factor for every row of the table."""
        zeros = values.new_zeros(*values.shape[:2], self.edges * self.num_basis)
        return zeros.scatter_add(2, rows.flatten(2), values.flatten(2))

    def gather(self, table: Tensor, rows: Tensor) -> Tensor:
        """The table's rows for each tap: [groups, rows, edges, taps, outputs]."""
        group = torch.arange(self.groups, device=rows.device).view(-1, 1, 1, 1)
        return table[group, rows].to(self.dtype)

    def _window_pixels(self, device: torch.device) -> Tensor:
        """[positions, taps] indices into the flattened pixels; one past the end for padding."""
        spec, count = self.spec, math.prod(self.size)
        pixels = torch.zeros(1, 1, dtype=torch.long, device=device)
        inside = torch.ones(1, 1, dtype=torch.bool, device=device)
        for axis, length in enumerate(self.size):
            starts = torch.arange(self.output_size[axis], device=device) * spec.stride[axis]
            steps = torch.arange(self.kernel[axis], device=device) * spec.dilation[axis]
            along = (starts[:, None] + steps - spec.pad_before[axis])[None, :, None, :]
            pixels = (pixels[:, None, :, None] * length + along).flatten(2).flatten(0, 1)
            inside = inside[:, None, :, None] & (along >= 0) & (along < length)
            inside = inside.flatten(2).flatten(0, 1)
        return torch.where(inside, pixels, count)


def _without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def _channels_last(tensor: Tensor, layout: _Layout) -> Tensor:
    return tensor.movedim(1, tensor.dim() - 1).to(layout.dtype)


def _scales(scale: Tensor, layout: _Layout) -> Tensor:
    return layout.windows(_channels_last(scale, layout).unsqueeze(-1))


def evaluate(
    call: Call,
    bounds: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """`Backend.forward`, returned."""
    layout = _Layout(call, bounds, x, weight)
    table = layout.table(weight)
    pieces = []
    with _without_autocast(x):
        for chunk in layout.chunks(x):
            values = _channels_last(x[chunk], layout)
            rows, factors = layout.taps(values, call.derivative)
            scales = None if scale is None else _scales(scale[chunk], layout)
            if scales is not None:
                factors = factors * scales
            if layout.spreads:
                y = layout.spread(rows, factors) @ table
            else:
                y = (layout.gather(table, rows) * factors.unsqueeze(-1)).sum((2, 3))
            if base is not None:
                activation = layout.silu(values, call.derivative)
                if scales is not None:
                    activation = activation * scales.squeeze(-1)
                y = y + activation @ layout.base_table(base)
            y = y.transpose(0, 1).reshape(values.shape[0], *layout.output_size, weight.shape[-1])
            pieces.append((y if bias is None else y + bias).movedim(y.dim() - 1, 1).to(call.dtype))
    return torch.cat(pieces).contiguous()


def gradients(
    call: Call,
    wanted: Wanted,
    bounds: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    base: Tensor | None,
    grad: Tensor,
) -> Gradients:
    """`Backend.backward`, returned."""
    layout = _Layout(call, bounds, x, weight)
    table = layout.table(weight)
    base_table = None if base is None else layout.base_table(base)
    x_pieces = []
    grad_table = torch.zeros_like(table, dtype=layout.dtype) if wanted.weight else None
    grad_base = torch.zeros_like(base_table) if wanted.base and base_table is not None else None
    with _without_autocast(x):
        for chunk in layout.chunks(x):
            values = _channels_last(x[chunk], layout)
            upstream = _channels_last(grad[chunk], layout).flatten(0, -2)
            upstream = upstream.unflatten(1, (layout.groups, layout.outputs)).transpose(0, 1)
            scales = 1.0 if scale is None else _scales(scale[chunk], layout)
            if wanted.x:
                slopes = _slopes(layout, values, call.derivative + 1, table, base_table, upstream)
                x_pieces.append(layout.sum_windows(slopes, values.shape[0]).to(x.dtype))
            if grad_table is not None:
                rows, factors = layout.taps(values, call.derivative)
                grad_table = _add_to_table(layout, grad_table, rows, factors * scales, upstream)
            if grad_base is not None:
                activation = layout.silu(values, call.derivative).unsqueeze(-1) * scales
                grad_base = grad_base + activation.squeeze(-1).transpose(1, 2) @ upstream
    if grad_table is not None:
        grad_table = grad_table.transpose(0, 1).reshape(weight.shape).to(weight.dtype)
    if grad_base is not None and base is not None:
        grad_base = grad_base.transpose(1, 2).reshape(base.shape).to(base.dtype)
    grad_bias = None
    if wanted.bias:
        grad_bias = grad.sum([0, *range(2, grad.dim())], dtype=layout.dtype).to(weight.dtype)
    return torch.cat(x_pieces) if wanted.x else None, grad_table, grad_base, grad_bias


def _slopes(
    layout: _Layout,
    x: Tensor,
    derivative: int,
    table: Tensor,
    base_table: Tensor | None,
    upstream: Tensor,
) -> Tensor:
    rows, factors = layout.taps(x, derivative)
    if layout.spreads:
        dots = (upstream @ table.transpose(1, 2)).gather(2, rows.flatten(2)).reshape(rows.shape)
    else:
        dots = (layout.gather(table, rows) * upstream[:, :, None, None]).sum(-1)
    slopes = (dots * factors).sum(-1)
    if base_table is None:
        return slopes
    return slopes + layout.silu(x, derivative) * (upstream @ base_table.transpose(1, 2))


def _add_to_table(
    layout: _Layout, total: Tensor, rows: Tensor, factors: Tensor, upstream: Tensor
) -> Tensor:
    if layout.spreads:
        return total + layout.spread(rows, factors).transpose(1, 2) @ upstream
    terms = (factors.unsqueeze(-1) * upstream[:, :, None, None]).flatten(1, 3)
    return total.scatter_add(1, rows.flatten(1).unsqueeze(-1).expand_as(terms), terms)


def unavailable(device: torch.device) -> str | None:
    """Stock operators run on every device."""
    return None


def forward(call: Call, *tensors: Any) -> None:
    *operands, y = tensors
    y.copy_(evaluate(call, *operands))


def backward(call: Call, *tensors: Any) -> None:
    operands, results = tensors[:-4], tensors[-4:]
    wanted = Wanted(*(result is not None for result in results))
    for result, gradient in zip(results, gradients(call, wanted, *operands), strict=True):
        if result is not None:
            result.copy_(gradient)
