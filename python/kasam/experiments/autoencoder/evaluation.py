"""What is measured of a trained autoencoder, and the images for its figures."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kasam.data import CLASSES, Split
from kasam.experiments.autoencoder.training import as_pixels
from kasam.models.kara import KARA
from kasam.sparsity import edge_norms
from kasam.tools.layers import spline_layers

_CHUNK = 1024
_NEAR_ZERO = 1e-3
_BLENDS = 8


@torch.no_grad()
def scores(
    model: KARA, train: Split, held_out: Split, device: torch.device
) -> dict[str, float | None]:
    """The mean squared error of a pixel, the probe's accuracy in percent, and the model's size."""
    model.eval()
    train_codes, codes = (
        torch.cat([model.encode(as_pixels(each, device)) for each in split.images.split(_CHUNK)])
        for split in (train, held_out)
    )
    error = sum(
        F.mse_loss(model.decode(some), as_pixels(images, device), reduction="sum").item()
        for some, images in zip(codes.split(_CHUNK), held_out.images.split(_CHUNK), strict=True)
    )
    predicted = linear_probe(train_codes.cpu(), train.labels, codes.cpu()).argmax(1)
    norms = [edge_norms(each).flatten() for each in spline_layers(model, optional=True).values()]
    return {
        "mse": error / held_out.images.numel(),
        "accuracy": _percent(predicted == held_out.labels),
        "parameters": sum(each.numel() for each in model.parameters()),
        "near_zero": _percent(torch.cat(norms) < _NEAR_ZERO) if norms else None,
    }


def _percent(flags: Tensor) -> float:
    return 100 * int(flags.sum()) / len(flags)


def linear_probe(train_codes: Tensor, labels: Tensor, codes: Tensor) -> Tensor:
    """The logits for `codes`, from logistic regression on the standardised training codes.

    It minimises the summed cross-entropy plus half the squared weights.
    """
    std, mean = torch.std_mean(train_codes.double(), 0, correction=0)
    x, new = ((each - mean) / std.masked_fill(std == 0, 1) for each in (train_codes, codes))
    weight = x.new_zeros(CLASSES, x.shape[1], requires_grad=True)
    bias = x.new_zeros(CLASSES, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=500, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(x, weight, bias), labels)
        loss = loss + weight.square().sum() / (2 * len(x))
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return F.linear(new, weight, bias).detach()


@torch.no_grad()
def pictures(model: KARA, held_out: Split, device: torch.device) -> dict[str, Tensor]:
    """Grids of shape [rows, columns, height, width], from the first image of each class."""
    model.eval()
    firsts = [int((held_out.labels == each).byte().argmax()) for each in range(CLASSES)]
    originals = as_pixels(held_out.images[firsts], device)
    codes = model.encode(originals)
    starts, ends = codes.unsqueeze(1).chunk(2)
    steps = torch.linspace(0, 1, _BLENDS, device=device).unsqueeze(1)
    left, right = originals.unsqueeze(1).chunk(2)
    grids = {
        "originals": originals.unflatten(0, (2, -1)),
        "reconstructions": model.decode(codes).unflatten(0, (2, -1)),
        "interpolation": torch.cat([left, model.decode(starts.lerp(ends, steps)), right], 1),
    }
    return {name: grid.squeeze(2).cpu() for name, grid in grids.items()}
