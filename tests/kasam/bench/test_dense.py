import pytest
import torch
from torch import nn

import kasam
import kasam_ops
from kasam.accuracy import relative_error
from kasam.bench import to_dense
from kasam_ops.spec import EXTRAPOLATIONS
from tool_cases import randomized


def two_derivatives(model, x):
    x = x.clone().requires_grad_()
    leaves = [x, *model.parameters()]
    y = model(x)
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True, materialize_grads=True)
    total = sum(each.square().sum() for each in first)
    return [y, *first, *torch.autograd.grad(total, leaves, materialize_grads=True)]


def assert_same_function(model, x, dense=None):
    actual = two_derivatives(dense or to_dense(model), x)
    with kasam_ops.use_backend("reference"):
        expected = two_derivatives(model, x)
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-10


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("features", [2, 13])
def test_linear_matches_the_reference_on_knots_and_off_the_range(order, extrapolation, features):
    layer = kasam.SplineLinear(
        features, 3, grid_size=4, spline_order=order, extrapolation=extrapolation
    )
    knots = torch.arange(-8, 9).double().div(2).unsqueeze(1).expand(-1, features)
    assert_same_function(randomized(layer.double()), torch.cat([draw(20, features), knots]))


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("order", [1, 3])
def test_sam_sums_its_densities_on_per_feature_ranges(order, extrapolation):
    ends = torch.tensor([-1.0, 0.0, 0.5]), torch.tensor([1.0, 2.0, 0.75])
    layer = kasam.SAM(
        3, 2, num_basis=(4, 8, 11), grid_range=ends, spline_order=order, extrapolation=extrapolation
    )
    assert_same_function(randomized(layer.double()), draw(4, 5, 3))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (kasam.SplineConv2d(4, 6, (2, 3), groups=2, dilation=2), (1, 4, 5, 7)),
        (kasam.SplineConv2d(9, 2, 3, 2, 1, extrapolation="periodic"), (2, 9, 5, 4)),
        (kasam.SplineConv2d(2, 3, 3, padding="same", base_activation=None), (2, 5, 4)),
        (kasam.SplineConv1d(2, 3, 3, padding=2, padding_mode="reflect", bias=False), (2, 2, 6)),
        (kasam.SplineConv3d(1, 2, 2, base_activation=nn.Tanh), (1, 1, 3, 3, 3)),
        (kasam.SplineActivation(11, dim=1), (2, 11, 3)),
        (kasam.SplineActivation(1, extrapolation="periodic", base_activation=None), (5, 1)),
        (kasam.SplineLinear(3, 2, base_activation=None), (3,)),
        (kasam.SplineLinear(3, 2, False, base_activation=nn.ReLU(inplace=True)), (4, 3)),
    ],
)
def test_other_layers_and_options_match_the_reference(layer, shape):
    assert_same_function(randomized(layer.double()), draw(*shape))


def test_a_model_is_copied_and_calls_none_of_our_kernels(monkeypatch):
    class Doubled(kasam.SplineLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = randomized(
        nn.Sequential(Doubled(12, 3), nn.Tanh(), nn.Sequential(kasam.SAM(3))).double()
    )
    dense = to_dense(model)
    assert_same_function(model, draw(5, 12), dense)
    assert dense[0].spline_weight.data_ptr() != model[0].spline_weight.data_ptr()

    monkeypatch.setattr(kasam_ops.routing, "forward", None)
    dense(draw(5, 12))
    with pytest.raises(TypeError):
        model(draw(5, 12))


def test_it_follows_a_cast_and_a_loaded_grid():
    dense = to_dense(kasam.SplineLinear(12, 2)).double()
    other = randomized(kasam.SplineLinear(12, 2, grid_range=(-0.3, 1.7)).double())
    dense.load_state_dict(other.state_dict())
    assert_same_function(other, draw(5, 12), dense)


def test_it_traces_without_a_graph_break():
    model = nn.Sequential(kasam.SplineConv1d(2, 3, 2), kasam.SplineLinear(4, 2), kasam.SAM(2))
    dense, x = to_dense(randomized(model.double())), draw(3, 2, 5)
    assert torch.equal(torch.compile(dense, fullgraph=True, backend="eager")(x), dense(x))
