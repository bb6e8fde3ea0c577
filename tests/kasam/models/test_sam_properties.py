"""The three properties that the KASAM paper proves, on the fused kernels."""

import pytest
import torch

from kasam import SAM
from kasam_ops import use_backend

pytestmark = [
    pytest.mark.parametrize("inputs", [1, 2, 7]),
    pytest.mark.parametrize("num_basis", [12, 32, 1000]),
]


def gradients(x, num_basis):
    """Each row's gradient with respect to the coefficients."""
    model = SAM(x.shape[1], num_basis=num_basis)
    torch.nn.init.normal_(model.spline_weight)
    with use_backend("cpu"):
        return torch.stack([torch.autograd.grad(model(row), model.spline_weight)[0] for row in x])


def points(inputs, num_basis):
    """Random ones, both ends, and a knot."""
    special = torch.tensor([[0], [1], [2 / (num_basis - 3)]]).expand(3, inputs)
    return torch.cat([torch.rand(40, inputs), special])


def test_at_most_four_entries_for_each_input_are_not_zero(inputs, num_basis):
    counts = gradients(points(inputs, num_basis), num_basis).count_nonzero((2, 3))
    assert counts.max() == 4
    assert counts.min() >= 3


def test_the_l1_norm_is_the_number_of_inputs_at_any_density(inputs, num_basis):
    # The bases are non-negative and sum to one, which is within the paper's bound of 4 (2/3) n.
    norms = gradients(points(inputs, num_basis), num_basis).abs().sum((1, 2, 3))
    torch.testing.assert_close(norms, torch.full_like(norms, inputs))


def test_points_are_orthogonal_when_distant_in_every_input(inputs, num_basis):
    cell = 1 / (num_basis - 3)
    x = 0.5 * torch.rand(20, inputs)
    distant = x + 4.001 * cell + (0.5 - 4.001 * cell) * torch.rand(20, inputs)
    on_the_cross = torch.cat([x[:, :1] + cell, distant[:, 1:]], 1)

    def products(other):
        return (gradients(x, num_basis) * gradients(other, num_basis)).sum((1, 2, 3))

    assert (products(distant) == 0).all()
    assert (products(on_the_cross) > 0.1).all()
