"""Sizes and builds the layers of KARA's encoder or decoder."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from kasam.layers.conv import SplineConv2d
from kasam.layers.linear import SplineLinear

HIDDEN_RANGE = (-2.0, 2.0)  # two standard deviations, after normalisation
_SPLINE_KINDS = ("la", "sila")


class Half(NamedTuple):
    """The plan of an encoder or a decoder."""

    kind: str
    input_shape: tuple[int, ...]
    widths: tuple[int, ...]
    outputs: int
    grid: dict[str, Any]

    def layers(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """Each layer's inputs, outputs and kernel, which is () if it is no convolution."""
        inputs, *size = self.input_shape
        dense = self.widths
        if self.kind in ("conv", "sila"):
            dense = ()
            for channels in self.widths:
                yield inputs, channels, tuple(3 if side == 1 else 4 for side in size)
                inputs, size = channels, [max(1, side // 2) for side in size]
        for pair in itertools.pairwise((inputs * math.prod(size), *dense, self.outputs)):
            yield *pair, ()

    def weights_of_a_spline(self) -> int:
        return int(self.grid["grid_size"] + self.grid["spline_order"] + 1)

    def num_weights(self) -> int:
        edges = sum(math.prod((*sizes, *kernel)) for *sizes, kernel in self.layers())
        return edges * (self.weights_of_a_spline() if self.kind in _SPLINE_KINDS else 1)

    def as_large_as(self, kind: str, narrowest: int) -> "Half":
        """With the widths scaled alike, to hold as many weights as they would in `kind`."""
        if kind == self.kind or not self.widths:
            return self
        if self.kind == "conv":
            # Only the convolutions: matching the last layer too would triple their arithmetic.
            factor = math.sqrt(self.weights_of_a_spline())
            return self._replace(widths=tuple(round(each * factor) for each in self.widths))
        target, widest = self._replace(kind=kind).num_weights(), max(self.widths)

        def scaled(width: int) -> Half:
            widths = (max(narrowest, round(each * width / widest)) for each in self.widths)
            return self._replace(widths=tuple(widths))

        return scaled(
            bisect.bisect_left(range(target), target, key=lambda i: scaled(i).num_weights())
        )

    def modules(
        self, input_range: tuple[float, float], last_bias: bool, factory: dict[str, Any]
    ) -> Iterator[nn.Module]:
        splines = self.kind in _SPLINE_KINDS
        convolution, linear = (SplineConv2d, SplineLinear) if splines else (nn.Conv2d, nn.Linear)
        flat = len(self.input_shape) == 1
        for index, (inputs, outputs, kernel) in enumerate(self.layers()):
            last = index == len(self.widths)
            # Normalisation would undo a bias.
            keywords: dict[str, Any] = factory | {"bias": last and last_bias}
            if splines:
                keywords |= self.grid | {"grid_range": HIDDEN_RANGE if index else input_range}
            if kernel:
                yield convolution(inputs, outputs, (kernel[0], kernel[1]), 2, 1, **keywords)
            else:
                if not flat:
                    yield nn.Flatten()
                flat = True
                yield linear(inputs, outputs, **keywords)
            if not last:
                # A spline can shift and scale its input for itself. ReLU cannot.
                norm = nn.BatchNorm2d if kernel else nn.BatchNorm1d
                yield norm(outputs, affine=not splines, **factory)
                if not splines:
                    yield nn.ReLU()
