"""Checkpoints that the libraries themselves saved, with their own outputs."""

from pathlib import Path

import pytest
import torch

import kasam

SAMPLES = Path(__file__).parents[4] / "shared/data/checkpoints"


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample checkpoints are not present")
@pytest.mark.parametrize(
    "name",
    [
        "efficient_kan",
        "efficient_kan_uneven_knots",
        "pykan",
        "pykan_uneven_knots",
        "torch_conv_kan",
    ],
)
def test_outputs_agree(name):
    sample = torch.load(SAMPLES / f"{name}.pt", weights_only=True)
    library = name.removesuffix("_uneven_knots")
    config = sample["config"] if library == "torch_conv_kan" else {}
    model = getattr(kasam.convert, f"from_{library}")(sample["state_dict"], **config)
    tolerance = 1e-5 if library == name else 1e-3
    torch.testing.assert_close(model(sample["input"]), sample["output"], rtol=0, atol=tolerance)
