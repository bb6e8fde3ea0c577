"""torch-conv-kan's `KANConv1DLayer`, `KANConv2DLayer` and `KANConv3DLayer`."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kasam.convert.checkpoint import Checkpoint
from kasam.layers.base import BaseActivation
from kasam.layers.conv import SplineConv1d, SplineConv2d, SplineConv3d
from kasam.layers.initialization import with_empty_weights
from kasam_ops.grid import GridRange, PerAxis, per_axis, whole_number

_CONVOLUTIONS = {1: SplineConv1d, 2: SplineConv2d, 3: SplineConv3d}
_INSTANCE_NORMS = {1: nn.InstanceNorm1d, 2: nn.InstanceNorm2d, 3: nn.InstanceNorm3d}
_BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_DROPOUTS = {1: nn.Dropout1d, 2: nn.Dropout2d, 3: nn.Dropout3d}
_TRACK = "track_running_stats"
_NORM_KEYWORDS = ("eps", "momentum", "affine", _TRACK)


@torch.inference_mode(False)
@torch.no_grad()
def from_torch_conv_kan(
    state_dict: Mapping[str, Tensor],
    *,
    prefix: str = "",
    layers: Sequence[Mapping[str, Any]] | None = None,
    **config: Any,
) -> nn.Sequential:
    """An `nn.Sequential` of conv, norm and activation for a layer; one of those for a stack.

    Args:
        prefix: convert only the keys under this name.
        layers: for a stack of layers, what each one's config has beside `config`.
        config: the keywords that the layer was built with, and with that library's defaults.
            A state dict does not record `stride`, `padding`, `dilation`, `grid_range`,
            `spline_order`, `base_activation`, `dropout` or `norm_layer`.
    """
    checkpoint = Checkpoint(state_dict, "torch-conv-kan", prefix)
    names = _in_running_order(checkpoint.find(r"(.*\.|)spline_conv\.0\.weight") or [""])
    if layers is not None and len(layers) != len(names):
        raise ValueError(f"layers has {len(layers)} configs, for {len(names)} layers")
    blocks = [
        _read_block(checkpoint, name, **{**config, **own})
        for name, own in zip(names, layers or [{}] * len(names), strict=True)
    ]
    checkpoint.finish()
    return (blocks[0] if names == [""] else nn.Sequential(*blocks)).to(checkpoint.device)


def _in_running_order(names: list[str]) -> list[str]:
    """The layers of a stack, which are numbered from 0 with no other module between them."""
    if names == [""]:
        return names
    stem = re.sub(r"\d+\.$", "", names[0])
    stack = [f"{stem}{index}." for index in range(len(names))]
    if set(stack) != set(names):
        raise ValueError(
            f"the state dict does not say what runs around the layers {names}: convert each "
            f"with a prefix, such as prefix={names[0]!r}, and put it in your own model"
        )
    return stack


def _read_block(
    checkpoint: Checkpoint,
    name: str,
    *,
    input_dim: int | None = None,
    output_dim: int | None = None,
    kernel_size: PerAxis | None = None,
    groups: int | None = None,
    grid_size: int | None = None,
    spline_order: int = 3,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    grid_range: GridRange = (-1.0, 1.0),
    base_activation: BaseActivation = nn.GELU,
    dropout: float = 0.0,
    norm_layer: type[nn.Module] | None = None,
    **norm_keywords: Any,
) -> nn.Sequential:
    if unknown := [key for key in norm_keywords if key not in _NORM_KEYWORDS]:
        raise TypeError(f"the config has the unknown keywords {unknown}")
    count = max(1, len(checkpoint.find(re.escape(name) + r"spline_conv\.(\d+)\.weight")))

    def joined(part: str, entry: str, *shape: int | None) -> Tensor:
        first = checkpoint.take(f"{name}{part}.0.{entry}", *shape)
        rest = (checkpoint.take(f"{name}{part}.{g}.{entry}", *first.shape) for g in range(1, count))
        return torch.stack([first, *rest])

    base = joined("base_conv", "weight")
    if not 4 <= base.dim() <= 6 or not base.numel():
        raise ValueError(f"'{name}base_conv.0.weight' is not the weight of a convolution")
    _, each, inputs, *kernel = base.shape
    spline = joined("spline_conv", "weight", each, None, *kernel).flatten(0, 1)
    num_basis, leftover = divmod(spline.shape[1], inputs)
    if leftover or num_basis <= whole_number("spline_order", spline_order, 0):
        raise ValueError(
            f"'{name}spline_conv.0.weight' has {spline.shape[1]} channels, which are not the bases "
            f"of {inputs} inputs with spline_order {spline_order}"
        )
    axes, outputs = len(kernel), count * each
    sizes = kernel_size and per_axis("kernel_size", kernel_size, axes, 1)
    for key, given, found in (
        ("input_dim", input_dim, count * inputs),
        ("output_dim", output_dim, outputs),
        ("kernel_size", sizes, tuple(kernel)),
        ("groups", groups, count),
        ("grid_size", grid_size, num_basis - spline_order),
    ):
        if given is not None and given != found:
            raise ValueError(f"the config has {key}={given}, but the state dict has {found}")

    if base_activation is None:  # the library's spelling of the identity
        base_activation = nn.Identity
    conv = with_empty_weights(
        _CONVOLUTIONS[axes],
        *(count * inputs, outputs, kernel, stride, padding, dilation, count),
        bias=False,
        grid_size=num_basis - spline_order,
        grid_range=grid_range,
        spline_order=spline_order,
        base_activation=base_activation,
        dtype=checkpoint.dtype,
    )
    assert conv.base_weight is not None
    conv.base_weight.copy_(base.flatten(0, 1))
    conv.spline_weight.copy_(spline.unflatten(1, (inputs, num_basis)).movedim((2, 0), (-2, -1)))

    norm_layer = norm_layer or _INSTANCE_NORMS[axes]
    if norm_layer not in (_INSTANCE_NORMS[axes], _BATCH_NORMS[axes]):
        raise ValueError(f"norm_layer must be a {axes}-d instance or batch norm, got {norm_layer}")
    has_statistics = f"{name}layer_norm.0.running_mean" in checkpoint
    if has_statistics and not (norm_layer is _BATCH_NORMS[axes] or norm_keywords.get(_TRACK)):
        raise ValueError(f"'{name}layer_norm' has running statistics: pass its class as norm_layer")
    saved = {"affine": f"{name}layer_norm.0.weight" in checkpoint, _TRACK: has_statistics}
    # Both norms treat each channel alone, so one serves all the groups.
    norm = norm_layer(outputs, **(saved | norm_keywords), dtype=checkpoint.dtype)
    for entry, tensor in norm.state_dict().items():
        if tensor.dim():
            tensor.copy_(joined("layer_norm", entry, each).flatten())
        else:
            tensor.copy_(joined("layer_norm", entry)[0])

    slopes = joined("prelus", "weight", 1).flatten()
    activation = nn.PReLU(1 if count == 1 else outputs, dtype=checkpoint.dtype)
    activation.weight.copy_(slopes if count == 1 else slopes.repeat_interleave(each))
    block = nn.Sequential(OrderedDict(conv=conv, norm=norm, activation=activation))
    if dropout:
        block.add_module("dropout", _DROPOUTS[axes](dropout))
    return block
