import pytest
import torch
from torch import nn

from kasam import SAM
from oracles import scipy_basis


def test_starts_at_zero_with_one_parameter():
    layer = SAM(3)
    assert [(name, p.shape) for name, p in layer.named_parameters()] == [
        ("spline_weight", (3, 32, 1))
    ]
    assert torch.equal(layer(torch.randn(2, 5, 3)), torch.zeros(2, 5, 1))


@pytest.mark.parametrize("densities", [(32,), (4, 8, 16, 32)])
def test_sums_its_densities_on_the_unit_interval_and_is_constant_beyond(backend, densities):
    layer = SAM(3, 2, num_basis=densities, dtype=torch.float64)
    nn.init.normal_(layer.spline_weight)
    x = 0.5 + torch.randn(40, 3, dtype=torch.float64)
    bases = torch.cat([scipy_basis(x.clamp(0, 1), each, (0, 1)) for each in densities], dim=-1)
    torch.testing.assert_close(layer(x), torch.einsum("bik,iko->bo", bases, layer.spline_weight))


def test_learning_at_one_point_leaves_distant_points_exactly_alone():
    layer = SAM(1)
    layer(torch.tensor([[0.1]])).sum().backward()
    assert layer.spline_weight.grad.count_nonzero() == 4
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert layer(torch.tensor([0.1])) < 0
    assert not layer(torch.linspace(0.25, 1, 50)[:, None]).any()


@pytest.mark.parametrize(
    ("num_basis", "message"),
    [((), r"at least one density, got \(\)"), ((8, 3), "num_basis must be from 4 to .*, got 3")],
)
def test_bad_densities_are_refused(num_basis, message):
    with pytest.raises(ValueError, match=message):
        SAM(2, num_basis=num_basis)
