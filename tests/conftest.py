"""Fixtures for the whole suite."""

import os

import pytest
import torch

import kasam_ops

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and OpenMP threads that share a core spin.
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "torch", "reference"])
def backend(request):
    """Runs the test on each back end that takes CPU tensors, and gives its name."""
    with kasam_ops.use_backend(request.param):
        yield request.param
