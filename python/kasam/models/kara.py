"""The Kolmogorov-Arnold representation autoencoder, and the paper's ablations of it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import Device, SplineLayer
from kasam.models.kara_half import HIDDEN_RANGE, Half
from kasam.sparsity import sparsity_loss
from kasam_ops.grid import whole_number

ENCODERS = ("linear", "conv", "la", "sila")
DECODERS = ("linear", "la")
DECODER_WIDTH = 160
_PIXEL_RANGE = (0.0, 1.0)
# Of the usual initial weights. Every layer is normalised or amplified, so small ones keep the
# signal's size, and are sooner unlearned at the paper's learning rate.
_INITIAL_SCALE = 0.3
_OUTPUT_GAINS = {"la": 8.0, "linear": 3.0}  # each decoder's best on the validation split


class KARA(nn.Module):
    """An autoencoder for images with pixels in [0, 1], of shape [..., *image_shape].

    The encoder is 4x4 SILA layers of stride 2 and then an LA layer; the decoder is LA layers and
    a sigmoid. Batch normalisation between the layers keeps their inputs on the grids, so call
    `eval()` before inference.

    Args:
        image_shape: (channels, height, width).
        encoder: "sila", or an ablation: "la", "conv" or "linear". The last two use ReLU.
        decoder: "la" or "linear".
        encoder_widths: the channels of each SILA layer.
        decoder_widths: the features of each hidden layer of the decoder.
        match_parameters: scale an ablation's widths until it has about as many parameters as the
            half that it replaces. If False it takes the widths as they are.
        grid_size, spline_order: of every spline.
        output_gain: the factor on each logit's difference from its mean over the images;
            None means 8 for the "la" decoder and 3 for the "linear" one.

    Attributes:
        encoder, decoder: each an `nn.Sequential`.
        encoder_widths, decoder_widths: the widths as built.
    """

    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        latent_dim: int = 16,
        *,
        encoder: str = "sila",
        decoder: str = "la",
        encoder_widths: Sequence[int] = (8, 16),
        decoder_widths: Sequence[int] = (DECODER_WIDTH,),
        match_parameters: bool = True,
        grid_size: int = 5,
        spline_order: int = 3,
        output_gain: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.image_shape = shape = _sizes("image_shape", image_shape)
        if len(shape) != 3:
            raise ValueError(f"image_shape must be (channels, height, width), got {shape}")
        self.latent_dim = latent = whole_number("latent_dim", latent_dim, 1)
        if encoder not in ENCODERS:
            raise ValueError(f"encoder must be one of {ENCODERS}, got {encoder!r}")
        if decoder not in DECODERS:
            raise ValueError(f"decoder must be one of {DECODERS}, got {decoder!r}")
        output_gain = _OUTPUT_GAINS[decoder] if output_gain is None else output_gain
        if not 0 < output_gain < math.inf:
            raise ValueError(f"output_gain must be finite and positive, got {output_gain}")
        grid = {
            "grid_size": whole_number("grid_size", grid_size, 1),
            "spline_order": whole_number("spline_order", spline_order, 0),
        }
        first = Half(encoder, shape, _sizes("encoder_widths", encoder_widths), latent, grid)
        widths = _sizes("decoder_widths", decoder_widths)
        second = Half(decoder, (latent,), widths, math.prod(shape), grid)
        if match_parameters:
            # An LA layer on every pixel is so large that matching it would starve the code.
            first = first.as_large_as("sila", 2 * latent if encoder == "la" else 1)
            second = second.as_large_as("la", 1)
        self.encoder_widths, self.decoder_widths = first.widths, second.widths

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.encoder = nn.Sequential(
            *first.modules(_PIXEL_RANGE, False, factory),
            nn.BatchNorm1d(latent, affine=False, **factory),
        )
        self.decoder = nn.Sequential(
            *second.modules(HIDDEN_RANGE, True, factory),
            Contrast(math.prod(shape), output_gain, **factory),
            nn.Sigmoid(),
            nn.Unflatten(1, shape),
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for layer in itertools.chain(self.encoder, self.decoder):
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]
            if isinstance(layer, SplineLayer):
                assert layer.base_weight is not None
                nn.init.kaiming_uniform_(layer.base_weight, math.sqrt(5))  # as nn.Linear does
            if isinstance(layer, SplineLayer | nn.Linear | nn.Conv2d):
                for parameter in layer.parameters():
                    parameter.mul_(_INITIAL_SCALE)

    def encode(self, images: Tensor) -> Tensor:
        """[..., *image_shape] to standardised codes, [..., latent_dim]."""
        return _on_batch(self.encoder, images, self.image_shape, "images")

    def decode(self, codes: Tensor) -> Tensor:
        """[..., latent_dim] to images."""
        return _on_batch(self.decoder, codes, (self.latent_dim,), "codes")

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(self.encode(images))

    def objective(
        self,
        images: Tensor,
        reconstructions: Tensor,
        sparsity: float = 0.01,
        mu: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    ) -> Tensor:
        """The paper's equation 15, with the squared error summed over an image's pixels.

        Args:
            sparsity: lambda, the factor of the whole penalty.
            mu: the factors of the encoder's L1 norm and entropy, and then of the decoder's.
        """
        if images.shape != reconstructions.shape or images.shape[-3:] != self.image_shape:
            raise ValueError(
                f"images and reconstructions must have one shape that ends in {self.image_shape}, "
                f"got {tuple(images.shape)} and {tuple(reconstructions.shape)}"
            )
        if not 0 <= sparsity < math.inf:
            raise ValueError(f"sparsity must be finite and at least 0, got {sparsity}")
        if len(mu) != 4 or not all(0 <= each < math.inf for each in mu):
            raise ValueError(f"mu must be four finite numbers of at least 0, got {mu}")
        error = nn.functional.mse_loss(reconstructions, images) * math.prod(self.image_shape)
        if not sparsity:
            return error
        penalty = sparsity_loss(self.encoder, *mu[:2]) + sparsity_loss(self.decoder, *mu[2:])
        return error + sparsity * penalty


class Contrast(nn.Module):
    """Multiplies each feature's difference from its mean by `gain`.

    A layer's bases are never negative, so its gradient is mostly the part that moves every image
    alike. The gain lets the rest learn as fast. The mean is the batch's, and after `eval()` a
    running one, as in batch normalisation.
    """

    running_mean: Tensor

    def __init__(
        self, features: int, gain: float, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.gain = float(gain)
        self.register_buffer("running_mean", torch.zeros(features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        self.running_mean.zero_()

    def forward(self, x: Tensor) -> Tensor:
        mean = self.running_mean
        if self.training and x.shape[0]:
            mean = x.mean(0, dtype=mean.dtype)
            self.running_mean.lerp_(mean.detach(), 0.1)
        return torch.add(mean * (1 - self.gain), x, alpha=self.gain).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, gain={self.gain:g}"


def _sizes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    return tuple(whole_number(name, each, 1) for each in values)


def _on_batch(half: nn.Module, x: Tensor, sample: tuple[int, ...], name: str) -> Tensor:
    """Calls `half` with any leading axes of x as one batch axis."""
    if x.shape[-len(sample) :] != sample:
        raise ValueError(f"the shape of {name} must end in {sample}, got {tuple(x.shape)}")
    y = half(x.reshape(-1, *sample))
    return y.reshape(*x.shape[: -len(sample)], *y.shape[1:])
