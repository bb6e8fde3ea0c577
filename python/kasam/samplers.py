"""Sources of inputs for pseudo-rehearsal."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kasam.checks import check_rows, require_tensor
from kasam_ops.grid import whole_number

Sampler = Callable[[int], Tensor]
"""Takes a count, and returns that many inputs along the first axis."""

# The input values that are drawn or labelled at once, so that a data set of images fits in memory.
VALUES_AT_ONCE = 2**20


def sample(sampler: Sampler, count: int) -> Tensor:
    return require_tensor("the sampler's result", sampler(count))


class UniformSampler:
    """Draws inputs of `shape` uniformly from lo to hi, which are numbers or one for each feature.

    Samples are on the device of `generator` if there is one, and otherwise on that of `lo`.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        lo: float | Sequence[float] | Tensor = 0.0,
        hi: float | Sequence[float] | Tensor = 1.0,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self.shape = tuple(whole_number("shape", size, 1) for size in sizes)
        self.generator = generator
        start = torch.as_tensor(lo, device=None if generator is None else generator.device)
        end = torch.as_tensor(hi, device=start.device)
        dtype = torch.promote_types(torch.result_type(start, end), torch.float32)
        try:
            self.lo, self.hi = (each.detach().to(dtype).expand(self.shape) for each in (start, end))
        except RuntimeError:
            raise ValueError(
                f"lo and hi must broadcast to {self.shape}, "
                f"got shapes {tuple(start.shape)} and {tuple(end.shape)}"
            ) from None
        if not ((self.lo <= self.hi) & (self.hi - self.lo).isfinite()).all():
            raise ValueError(f"the range must be finite with lo <= hi, got ({lo}, {hi})")

    def __call__(self, count: int) -> Tensor:
        shares = self.lo.new_empty(count, *self.shape).uniform_(generator=self.generator)
        return self.lo.lerp(self.hi, shares)


class AwayFrom:
    """Draws from `sampler`, but not where the new inputs `x` lie, so that the two never disagree.

    "Where" is the cells of a grid on x's bounding box that hold any of x. `cells` is the number
    along each feature; by default it is the largest power of two that leaves an average of eight
    distinct rows in an occupied cell.
    """

    _ROWS_PER_CELL = 8
    _MOST_CELLS = 2**20
    _LARGEST_DRAW = 2**13  # rows; bounds the memory when most samples are rejected
    _MOST_FAILED_DRAWS = 2**7

    def __init__(self, sampler: Sampler, x: Tensor, *, cells: int | None = None) -> None:
        check_rows(x)
        rows = x.detach().flatten(1).to(torch.promote_types(x.dtype, torch.float32))
        self.sampler = sampler
        self._lo, self._hi = rows.aminmax(dim=0)
        # Cells are hashed, because numbering them all would overflow with many features.
        fixed = torch.Generator().manual_seed(0)
        multipliers = torch.randint(2**62, self._lo.shape, generator=fixed, device="cpu")
        self._multipliers = multipliers.to(x.device)
        self.cells = self._finest(rows) if cells is None else whole_number("cells", cells, 1)
        self._occupied = self._keys(rows, self.cells).unique()

    def __call__(self, count: int) -> Tensor:
        kept = self._draw(count)
        drawn = count
        largest = max(count, min(self._LARGEST_DRAW, VALUES_AT_ONCE // len(self._lo)), 1)
        while len(kept) < count:
            if drawn >= self._MOST_FAILED_DRAWS * largest and not len(kept):
                raise ValueError(
                    f"all {drawn} samples fell where x lies, which leaves nothing to rehearse; "
                    f"give the sampler a wider range than x's, or pass more cells than {self.cells}"
                )
            more = min(drawn, largest)
            kept, drawn = torch.cat([kept, self._draw(more)]), drawn + more
        return kept[:count]

    def _draw(self, count: int) -> Tensor:
        samples = sample(self.sampler, count)
        if samples.dim() < 2 or (len(samples), samples.shape[1:].numel()) != (count, len(self._lo)):
            raise ValueError(
                f"sampler({count}) must give {count} rows of x's {len(self._lo)} features, "
                f"got shape {tuple(samples.shape)}"
            )
        rows = samples.flatten(1).to(self._lo)
        keys = self._keys(rows, self.cells)
        nearest = torch.searchsorted(self._occupied, keys).clamp_(max=len(self._occupied) - 1)
        in_box = ((rows >= self._lo) & (rows <= self._hi)).all(1)
        return samples[~(in_box & (self._occupied[nearest] == keys)).to(samples.device)]

    def _keys(self, rows: Tensor, cells: int) -> Tensor:
        shares = ((rows - self._lo) / (self._hi - self._lo)).nan_to_num_()
        return ((shares * cells).clamp_(0, cells - 1).long() * self._multipliers).sum(1)

    def _finest(self, rows: Tensor) -> int:
        def occupied(cells: int) -> int:
            return len(self._keys(rows, cells).unique())

        most, cells = occupied(self._MOST_CELLS) / self._ROWS_PER_CELL, 1
        while occupied(2 * cells) <= most:
            cells *= 2
        return cells
