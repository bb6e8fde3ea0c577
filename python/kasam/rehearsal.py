"""Pseudo-rehearsal: learning from new data while holding a model to its own earlier outputs."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.models.frozen import frozen_copy
from kasam_ops.grid import whole_number

Sampler = Callable[[int], Tensor]
"""Takes a count, and returns that many inputs along the first axis."""

Loss = Callable[[Tensor, Tensor], Tensor]
ToTarget = Callable[[Tensor], Tensor]

# The input values that are labelled in one call, so that a data set of images fits in memory.
_VALUES_AT_ONCE = 2**20


class PseudoRehearsal:
    """Labels sampled inputs with a frozen copy of `model`, and mixes them with new data.

    It minimises rho * loss(f(x), y) + (1 - rho) * loss(f(z), frozen(z)), with z from `sampler`.
    Build a new one before each task, since the copy is taken here.

    Args:
        sampler: a `UniformSampler`, an `AwayFrom`, or any function from a count to inputs.
        rho: the new data's share, from 0 to 1.
        to_target: turns the copy's outputs into targets, such as logits into probabilities.
            `loss` needs none with torch's cross-entropy and NLL losses.
        generator: a CPU generator for `mix`'s choices; None uses torch's own.
    """

    def __init__(
        self,
        model: nn.Module,
        sampler: Sampler,
        rho: float = 0.5,
        *,
        to_target: ToTarget | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"rho must be from 0 to 1, got {rho}")
        if not callable(sampler):
            raise TypeError(f"sampler must be a function of a count, got {type(sampler).__name__}")
        self.frozen = frozen_copy(model)
        self.sampler, self.rho, self.to_target, self.generator = sampler, rho, to_target, generator

    def loss(
        self,
        model: Callable[[Tensor], Tensor],
        x: Tensor,
        y: Tensor,
        criterion: Loss = F.mse_loss,
    ) -> Tensor:
        """The loss of one batch and as many fresh samples, in one call of `model`."""
        _check_data(x, y)
        to_target = _targets_for(criterion) if self.to_target is None else self.to_target
        samples, targets = self._recall(len(x), x, y, to_target)
        new, rehearsed = model(torch.cat([x, samples])).split([len(x), len(samples)])
        return self.rho * criterion(new, y) + (1 - self.rho) * criterion(rehearsed, targets)

    def mix(self, x: Tensor, y: Tensor, size: int | None = None) -> tuple[Tensor, Tensor]:
        """A data set of `size` rows, or as many as x, for an ordinary training loop.

        Each row is with probability rho a random row of (x, y), and otherwise a labelled sample.
        """
        _check_data(x, y)
        size = len(x) if size is None else whole_number("size", size, 1)
        rehearsed = torch.rand(size, generator=self.generator, device="cpu") >= self.rho
        count = int(rehearsed.sum())
        # Many models cannot take an empty batch.
        samples, targets = self._recall(max(count, 1), x, y, self.to_target)
        if targets.shape[1:] != y.shape[1:] or targets.is_floating_point() != y.is_floating_point():
            raise ValueError(
                f"y has rows of shape {tuple(y.shape[1:])} and dtype {y.dtype}, but the model's "
                f"targets have {tuple(targets.shape[1:])} and {targets.dtype}; "
                "reshape y, or pass to_target"
            )
        rows = torch.randint(len(x), (size,), generator=self.generator, device="cpu")
        mixed_x, mixed_y = x[rows], y[rows]
        mixed_x[rehearsed], mixed_y[rehearsed] = samples[:count], targets[:count].to(y)
        return mixed_x, mixed_y

    @torch.no_grad()
    def _recall(
        self, count: int, x: Tensor, y: Tensor, to_target: ToTarget | None
    ) -> tuple[Tensor, Tensor]:
        """`count` samples with x's dtype and device, and their targets."""
        samples = _sample(self.sampler, count)
        if samples.shape != (count, *x.shape[1:]):
            raise ValueError(
                f"sampler({count}) must have shape {(count, *x.shape[1:])} to match x, "
                f"got {tuple(samples.shape)}"
            )
        if samples.is_floating_point() and not x.is_floating_point():
            raise TypeError(
                f"x has dtype {x.dtype}, which would truncate the sampler's {samples.dtype}; "
                "pass a sampler of integers, such as `lambda count: torch.randint(...)`"
            )
        samples = samples.to(x)
        batches = samples.split(max(1, _VALUES_AT_ONCE // max(1, x.shape[1:].numel())))
        outputs = torch.cat([_tensor("the model's output", self.frozen(each)) for each in batches])
        if to_target is not None:
            return samples, to_target(outputs)
        if not y.is_floating_point():
            raise TypeError(
                "y holds class indices, but the model's outputs are not targets of that kind; "
                "pass to_target, such as `lambda logits: logits.argmax(1)`"
            )
        return samples, outputs


def _targets_for(criterion: Loss) -> ToTarget | None:
    """What torch's classification losses take as targets. They would accept logits, and diverge."""
    if isinstance(criterion, functools.partial):
        criterion = criterion.func
    if criterion is F.cross_entropy or isinstance(criterion, nn.CrossEntropyLoss):
        return lambda logits: logits.softmax(1)
    if criterion is F.nll_loss or isinstance(criterion, nn.NLLLoss):
        return lambda log_probabilities: log_probabilities.argmax(1)
    if criterion is F.binary_cross_entropy_with_logits or isinstance(
        criterion, nn.BCEWithLogitsLoss
    ):
        return torch.sigmoid
    return None


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def _check_data(x: Tensor, y: Tensor) -> None:
    if len(_tensor("x", x)) != len(_tensor("y", y)) or not len(x):
        raise ValueError(f"x and y need equally many rows, not zero: got {len(x)} and {len(y)}")


def _sample(sampler: Sampler, count: int) -> Tensor:
    return _tensor("the sampler's result", sampler(count))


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
        if _tensor("x", x).dim() < 2 or x.numel() == 0:
            raise ValueError(f"x must hold rows of features, got shape {tuple(x.shape)}")
        if not x.isfinite().all():
            raise ValueError("x must be finite, but it holds NaN or infinity")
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
        largest = max(count, min(self._LARGEST_DRAW, _VALUES_AT_ONCE // len(self._lo)), 1)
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
        samples = _sample(self.sampler, count)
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
