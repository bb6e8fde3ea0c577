"""efficient-kan's `KANLinear` and `KAN`."""

from collections.abc import Mapping

from torch import Tensor, nn

from kasam.convert.checkpoint import Checkpoint
from kasam.convert.stack import Source, convert_stack
from kasam.layers.base import BaseActivation


def from_efficient_kan(
    state_dict: Mapping[str, Tensor],
    *,
    tolerance: float = 1e-3,
    x: Tensor | None = None,
    max_grid_size: int | None = None,
    base_activation: BaseActivation = nn.SiLU,
    prefix: str = "",
) -> nn.Module:
    """A `SplineLinear` for a `KANLinear`, or an `nn.Sequential` of them for a `KAN`.

    Args:
        tolerance: the largest error of an output, when uneven knots are refitted on a finer grid.
        x: inputs on which the tolerance must hold, beside those that are drawn from the knots.
        max_grid_size: the finest grid to try. None means 65536 cells, or 2^28 weights a layer.
        base_activation: the model's, which a state dict does not record.
        prefix: convert only the keys under this name.
    """
    checkpoint = Checkpoint(state_dict, "efficient-kan", prefix)
    depth = len(checkpoint.find(r"layers\.(\d+)\.spline_weight"))
    names = [f"layers.{index}." for index in range(depth)] or [""]
    sources = [_read_layer(checkpoint, name) for name in names]
    checkpoint.finish()
    layers = convert_stack(sources, checkpoint.dtype, base_activation, tolerance, x, max_grid_size)
    return (nn.Sequential(*layers) if depth else layers[0]).to(checkpoint.device)


def _read_layer(checkpoint: Checkpoint, name: str) -> Source:
    weight = checkpoint.take(f"{name}spline_weight", None, None, None)
    outputs, inputs, num_basis = weight.shape
    if f"{name}spline_scaler" in checkpoint:
        weight *= checkpoint.take(f"{name}spline_scaler", outputs, inputs).unsqueeze(-1)
    knots = checkpoint.take_knots(f"{name}grid", inputs, num_basis)
    base_weight = checkpoint.take(f"{name}base_weight", outputs, inputs)
    return Source(name[:-1], knots, weight.permute(1, 2, 0).contiguous(), base_weight)
