"""pykan 0.2's `KANLayer` and `KAN`."""

from collections.abc import Mapping

from torch import Tensor, nn

from kasam.convert.checkpoint import Checkpoint
from kasam.convert.stack import Source, convert_stack
from kasam.layers.base import BaseActivation


def from_pykan(
    state_dict: Mapping[str, Tensor],
    *,
    tolerance: float = 1e-3,
    x: Tensor | None = None,
    max_grid_size: int | None = None,
    base_activation: BaseActivation = nn.SiLU,
    prefix: str = "",
) -> nn.Module:
    """A `SplineLinear` for a `KANLayer`, or an `nn.Sequential` of them for a `KAN`.

    Masked edges stay at zero, as after `kasam.prune`. Symbolic edges and multiplication nodes are
    refused. The keywords are `from_efficient_kan`'s.
    """
    checkpoint = Checkpoint(state_dict, "pykan", prefix)
    depth = len(checkpoint.find(r"act_fun\.(\d+)\.coef"))
    sources = [_read_stage(checkpoint, index) for index in range(depth)]
    sources = sources or [_read_layer(checkpoint, "")]
    checkpoint.finish()
    layers = convert_stack(sources, checkpoint.dtype, base_activation, tolerance, x, max_grid_size)
    return (nn.Sequential(*layers) if depth else layers[0]).to(checkpoint.device)


def _read_layer(checkpoint: Checkpoint, name: str) -> Source:
    coef = checkpoint.take(f"{name}coef", None, None, None)
    inputs, outputs, num_basis = coef.shape
    mask, scale_base, scale_spline = (
        checkpoint.take(name + key, inputs, outputs) for key in ("mask", "scale_base", "scale_sp")
    )
    knots = checkpoint.take_knots(f"{name}grid", inputs, num_basis)
    weight = (coef * (mask * scale_spline).unsqueeze(-1)).transpose(1, 2).contiguous()
    edge_mask = None if mask.all() else mask != 0
    return Source(name[:-1], knots, weight, (mask * scale_base).t(), None, edge_mask)


def _read_stage(checkpoint: Checkpoint, index: int) -> Source:
    """A layer, with the two affine maps that follow it folded in."""
    layer = _read_layer(checkpoint, f"act_fun.{index}.")
    inputs, _, outputs = layer.weight.shape
    symbolic = checkpoint.take(f"symbolic_fun.{index}.mask", outputs, inputs).t().nonzero()
    if len(symbolic):
        edges = ", ".join(str((index, *edge)) for edge in symbolic[:6].tolist())
        raise ValueError(
            f"cannot represent the {len(symbolic)} symbolic edges of 'symbolic_fun.{index}', such "
            f"as {edges}: call `unfix_symbolic_all()` in pykan and save the model again"
        )
    checkpoint.take(f"symbolic_fun.{index}.affine")  # of no effect without a symbolic edge

    node_scale = checkpoint.take(f"node_scale_{index}", None)
    if len(node_scale) != outputs:
        raise ValueError(
            f"cannot represent the multiplication nodes after 'act_fun.{index}', which turn "
            f"{outputs} subnodes into {len(node_scale)} nodes"
        )
    scale, bias, node_bias = (
        checkpoint.take(f"{key}_{index}", outputs)
        for key in ("subnode_scale", "subnode_bias", "node_bias")
    )
    scale *= node_scale
    return layer._replace(
        weight=layer.weight * scale,
        base_weight=layer.base_weight * scale.unsqueeze(1),
        bias=bias * node_scale + node_bias,
    )
