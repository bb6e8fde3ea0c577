"""How much of each layer's input lies outside its range."""

from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.tools.probe import Probe
from kasam_ops.spec import compute_dtype


class RangeReport(dict[str, float]):
    """The share of input values outside the range, by layer name. It prints as a table.

    Attributes:
        below, above, nan: by layer name, each feature's share of such values.
    """

    def __init__(self, shares: dict[str, Tensor]) -> None:
        self.below, self.above, self.nan = (
            {name: each[kind] for name, each in shares.items()} for kind in range(3)
        )
        super().__init__({name: float(each.sum(0).mean()) for name, each in shares.items()})

    def __str__(self) -> str:
        names = {name: name or "(module)" for name in self}
        width = max(map(len, ["layer", *names.values()]))
        lines = [f"{'layer':{width}}  outside    below    above      NaN  worst feature"]
        for name, share in self.items():
            kinds = self.below[name], self.above[name], self.nan[name]
            shares = [share, *(float(kind.mean()) for kind in kinds)]
            worst, feature = torch.stack(kinds).sum(0).max(0)
            columns = "".join(f"{each:9.2%}" for each in shares)
            ending = f"{int(feature)} ({float(worst):.2%})" if worst else "-"
            lines.append(f"{names[name]:{width}}{columns}  {ending}")
        return "\n".join(lines)


def out_of_range(module: nn.Module, x: Any, *args: Any, **kwargs: Any) -> RangeReport:
    """What share of each spline layer's input is outside its range in `module(x, ...)`.

    NaN counts as outside. All calls of a layer count together, and a layer that gets no data is
    left out. The module does not change.
    """
    probe = Probe(module, (x, *args), kwargs)
    counts: dict[str, Tensor] = {}
    totals: dict[str, int] = {}

    def count(layer: SplineLayer, rows: Tensor) -> None:
        if rows.numel():
            # The ends are rounded as the kernels round them.
            rows = rows.to(compute_dtype(rows.dtype))
            lo, hi = layer.grid.to(rows.dtype)
            found = torch.stack([(rows < lo).sum(0), (rows > hi).sum(0), rows.isnan().sum(0)])
            name = probe.names[layer]
            counts[name] = found.cpu() + counts.get(name, 0)
            totals[name] = len(rows) + totals.get(name, 0)

    probe.run(count)
    return RangeReport({name: counts[name].double() / totals[name] for name in counts})
