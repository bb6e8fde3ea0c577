"""Pseudo-rehearsal: learning from new data while holding a model to its own earlier outputs."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kasam.checks import require_tensor
from kasam.models.frozen import frozen_copy
from kasam.samplers import VALUES_AT_ONCE, Sampler, sample
from kasam_ops.grid import whole_number

Loss = Callable[[Tensor, Tensor], Tensor]
ToTarget = Callable[[Tensor], Tensor]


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
        samples = sample(self.sampler, count)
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
        batches = samples.split(max(1, VALUES_AT_ONCE // max(1, x.shape[1:].numel())))
        parts = [require_tensor("the model's output", self.frozen(each)) for each in batches]
        outputs = torch.cat(parts)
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


def _check_data(x: Tensor, y: Tensor) -> None:
    if len(require_tensor("x", x)) != len(require_tensor("y", y)) or not len(x):
        raise ValueError(f"x and y need equally many rows, not zero: got {len(x)} and {len(y)}")
