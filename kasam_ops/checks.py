"""The one guard between users' tensors and the kernels' pointers."""

import torch
from torch import Tensor

from kasam_ops.spec import MAX_BASIS, Spec
from kasam_ops.torch_internals import any_autocast_enabled

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_tensor(name: str, value: object) -> None:
    """Refuses anything but a dense floating-point tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in DTYPES:
        raise TypeError(f"{name} must have one of the dtypes {DTYPES}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")


def check_convolution_input(x: Tensor, axes: int) -> None:
    """Refuses anything but [N, C, *size] or [C, *size]."""
    check_tensor("x", x)
    if x.dim() not in (axes + 1, axes + 2):
        raise ValueError(
            f"a {axes}-d convolution takes x with {axes + 2} axes, or {axes + 1} without a "
            f"batch, got shape {tuple(x.shape)}"
        )


def output_dtype(x: Tensor, parameters: dict[str, Tensor | None]) -> torch.dtype:
    """The dtype of y, after checking that the tensors agree in dtype and device.

    Autocast changes only this dtype. Rounding x would move it to another cell.
    """
    dtype, device = x.dtype, x.device
    autocast = (
        any_autocast_enabled()
        and dtype != torch.float64
        and not x.is_meta
        and torch.is_autocast_enabled(device.type)
    )
    for name, tensor in parameters.items():
        if tensor is None:
            continue
        check_tensor(name, tensor)
        if tensor.device != device:
            raise ValueError(f"x is on {device}, but {name} is on {tensor.device}")
        if tensor.dtype != dtype and (not autocast or tensor.dtype == torch.float64):
            raise TypeError(f"x has dtype {dtype}, but {name} has dtype {tensor.dtype}")
    return torch.get_autocast_dtype(device.type) if autocast else dtype


def check_num_basis(spec: Spec, num_basis: int) -> None:
    """Refuses a K axis that the spec's grids cannot fill."""
    if spec.densities:
        if sum(spec.densities) != num_basis:
            raise ValueError(
                f"num_basis {spec.densities} needs {sum(spec.densities)} bases in all, "
                f"but the weight has {num_basis}"
            )
    elif not spec.overhang < num_basis <= MAX_BASIS:
        raise ValueError(
            f"spline_order {spec.order} needs from {spec.overhang + 1} to {MAX_BASIS} bases, "
            f"got {num_basis}"
        )


def check_shapes(
    spec: Spec,
    bounds: Tensor | None,
    x: Tensor,
    weight: Tensor,
    base: Tensor | None,
    bias: Tensor | None,
) -> None:
    """Checks the shapes that `kasam_ops.spec` describes."""
    axes, groups = len(spec.stride), spec.groups
    if weight.dim() != axes + 3:
        layout = "[I, *kernel, K, O]" if axes else "[I, K, O]"
        raise ValueError(
            f"weight must have {axes + 3} axes, {layout}, got shape {tuple(weight.shape)}"
        )
    inputs, *kernel, num_basis, outputs = weight.shape
    features = inputs * groups
    check_num_basis(spec, num_basis)
    if x.dim() != axes + 2:
        raise ValueError(f"x must have {axes + 2} axes, got shape {tuple(x.shape)}")
    if x.shape[1] != features:
        noun = "channels" if axes else "features"
        raise ValueError(f"expected {features} input {noun}, got {x.shape[1]}")
    if outputs % groups:
        raise ValueError(f"{outputs} outputs do not divide into {groups} groups")
    if base is not None and base.shape != (outputs, inputs, *kernel):
        raise _shape_error("base_weight", base, (outputs, inputs, *kernel))
    if bias is not None and bias.shape != (outputs,):
        raise _shape_error("bias", bias, (outputs,))
    if bounds is not None:
        if bounds.shape != (2, features):
            raise _shape_error("the grid", bounds, (2, features))
        if bounds.device != x.device:
            raise ValueError(f"x is on {x.device}, but the grid is on {bounds.device}")
        if bounds.dtype not in DTYPES[:2]:
            raise TypeError(f"the grid must be float32 or float64, got {bounds.dtype}")
    if axes and any(each < 1 for each in (*kernel, *spec.output_size(x.shape[2:], kernel))):
        raise ValueError(
            f"a kernel of size {tuple(kernel)} with dilation {spec.dilation} does not fit an "
            f"input of size {tuple(x.shape[2:])} with padding {spec.pad_before}"
        )


def _shape_error(name: str, tensor: Tensor, expected: tuple[int, ...]) -> ValueError:
    return ValueError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
