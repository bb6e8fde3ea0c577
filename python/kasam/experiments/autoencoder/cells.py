"""The cells of the paper's tables, their published values, and the settings that they share."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from kasam.data import DATASETS
from kasam.models.kara import DECODERS, ENCODERS, KARA


@dataclasses.dataclass(frozen=True)
class Settings:
    """The first three are the paper's. It gives no architecture."""

    epochs: int = 50
    batch_size: int = 1024
    learning_rate: float = 0.001
    encoder_widths: tuple[int, ...] = (8, 16)
    decoder_widths: tuple[int, ...] = (160,)
    grid_size: int = 5
    spline_order: int = 3
    output_gain: float | None = None
    # The L1 norm is a sum over 140,000 edges: with a factor of 1 it outweighs the error.
    mu: tuple[float, ...] = (0.01, 1.0, 0.01, 1.0)
    images: int | None = None  # the most to take from each split
    validation: bool = False
    seed: int = 0


class Cell(NamedTuple):
    """One model to train. The defaults are the paper's."""

    dataset: str = "mnist"
    encoder: str = "sila"
    decoder: str = "la"
    latent: int = 16
    sparsity: float = 0.01

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def has_splines(self) -> bool:
        return self.encoder in ("la", "sila") or self.decoder == "la"

    def build(self, image_shape: Sequence[int], settings: Settings) -> KARA:
        return KARA(
            image_shape,
            self.latent,
            encoder=self.encoder,
            decoder=self.decoder,
            encoder_widths=settings.encoder_widths,
            decoder_widths=settings.decoder_widths,
            grid_size=settings.grid_size,
            spline_order=settings.spline_order,
            output_gain=settings.output_gain,
        )


# MSE and accuracy in percent on MNIST, and then on Fashion-MNIST.
_TABLE_2 = {
    ("linear", "linear", 8): ((0.0170, 79.38), (0.0145, 72.08)),
    ("linear", "linear", 16): ((0.0134, 82.80), (0.0127, 74.12)),
    ("linear", "linear", 32): ((0.0131, 84.65), (0.0120, 77.03)),
    ("conv", "linear", 8): ((0.0165, 79.13), (0.0150, 66.07)),
    ("conv", "linear", 16): ((0.0135, 81.44), (0.0132, 73.72)),
    ("conv", "linear", 32): ((0.0131, 86.08), (0.0130, 75.70)),
    ("la", "la", 8): ((0.0135, 88.10), (0.0126, 77.02)),
    ("la", "la", 16): ((0.0132, 89.92), (0.0104, 78.34)),
    ("la", "la", 32): ((0.0132, 90.40), (0.0095, 79.05)),
    ("sila", "la", 8): ((0.0101, 88.50), (0.0112, 78.17)),
    ("sila", "la", 16): ((0.0095, 90.01), (0.0095, 79.92)),
    ("sila", "la", 32): ((0.0089, 91.24), (0.0077, 81.01)),
}
PUBLISHED = {
    Cell(dataset, *model): scores
    for model, row in _TABLE_2.items()
    for dataset, scores in zip(DATASETS, row, strict=True)
} | {
    Cell(sparsity=1.0): (0.0135, 88.10),
    Cell(sparsity=0.1): (0.0113, 89.22),
    Cell(sparsity=0.001): (0.0104, 89.56),
    Cell(encoder="linear"): (0.0134, 84.83),
    Cell(encoder="conv"): (0.0134, 84.56),
    Cell(decoder="linear"): (0.0104, 89.90),
}
TABLES = {
    "1a": [Cell(sparsity=each) for each in (1.0, 0.1, 0.01, 0.001)],
    "1b": [Cell(encoder=each) for each in ENCODERS],
    "1c": [Cell(decoder=each) for each in DECODERS],
    "2": [Cell(dataset, *model) for dataset in DATASETS for model in _TABLE_2],
}
