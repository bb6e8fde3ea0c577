"""Reads a foreign state dict so that no entry is misread or passed over."""

import functools
import re
from collections.abc import Mapping

import torch
from torch import Tensor

# What DistributedDataParallel and torch.compile add, around a model or any part of it.
_WRAPPERS = ("module", "_orig_mod")


class Checkpoint:
    """The entries under `prefix`, which a converter takes one by one as float64 on the CPU.

    Attributes:
        dtype, device: where the converted module belongs. Half precision is widened, because it
            could not hold the products of the scales that are folded into the weights.
    """

    def __init__(self, state_dict: Mapping[str, Tensor], library: str, prefix: str) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}")
        start = [part for part in prefix.split(".") if part and part not in _WRAPPERS]
        self.library = library
        self._entries: dict[str, Tensor] = {}
        for key, value in state_dict.items():
            parts = [part for part in str(key).split(".") if part not in _WRAPPERS]
            if parts[: len(start)] != start:
                continue
            if not isinstance(value, Tensor):
                raise TypeError(f"{key!r} is a {type(value).__name__}: pass the state dict itself")
            name = ".".join(parts[len(start) :])
            if name in self._entries:
                raise ValueError(f"the state dict has {name!r} twice, under different wrappers")
            self._entries[name] = value.detach()
        if not self._entries:
            raise ValueError(f"the state dict has no entries under the prefix {prefix!r}")
        dtypes = [each.dtype for each in self._entries.values() if each.is_floating_point()]
        self.dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        self.device = next(iter(self._entries.values())).device

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def find(self, pattern: str) -> list[str]:
        """What the pattern's group matches, in each remaining key that the pattern matches."""
        return [match[1] for key in self._entries if (match := re.fullmatch(pattern, key))]

    def take(self, key: str, *shape: int | None) -> Tensor:
        """Removes an entry and returns a copy. A size of None, or no shape, stands for any."""
        if key not in self._entries:
            raise ValueError(
                f"{self.library} state dicts have {key!r}, but this one has "
                f"{self._listed() or 'no more entries'}; `prefix` selects a part of a larger model"
            )
        value = self._entries.pop(key)
        sizes = zip(shape, value.shape, strict=False)
        if shape and (len(shape) != value.dim() or any(a not in (None, b) for a, b in sizes)):
            expected = ", ".join("any" if each is None else str(each) for each in shape)
            raise ValueError(f"{key!r} must have shape ({expected}), got {tuple(value.shape)}")
        if not value.isfinite().all():
            raise ValueError(f"{key!r} holds NaN or an infinity")
        return value.cpu().to(torch.float64, copy=True)

    def take_knots(self, key: str, features: int, num_basis: int) -> Tensor:
        """The knots, [features, num_basis + order + 1], of a layer."""
        knots = self.take(key, features, None)
        order = knots.shape[1] - num_basis - 1
        if not 0 <= order < num_basis:
            raise ValueError(f"{key!r} has {knots.shape[1]} knots for {num_basis} bases")
        if (knots.diff() < 0).any():
            raise ValueError(f"{key!r} has knots that are out of order")
        return knots

    def finish(self) -> None:
        """Refuses whatever no converter took."""
        if self._entries:
            raise ValueError(
                f"cannot represent {self._listed()} of this {self.library} state dict; "
                "`prefix` selects a part of a larger model"
            )

    def _listed(self) -> str:
        keys = list(self._entries)
        return ", ".join(map(repr, keys[:6])) + (f" and {len(keys) - 6} more" if keys[6:] else "")
