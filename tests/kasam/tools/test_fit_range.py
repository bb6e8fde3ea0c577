import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from torch import nn

import kasam
from tool_cases import (
    Twice,
    assert_unchanged,
    build,
    every_model,
    layers_of,
    randomized,
    snapshot,
    stack,
    train,
)


def best_error(layer, x, target, rcond=1e-3):
    """The least root mean square error on the layer's grids, by SciPy's bases."""
    (lo, hi), order = layer.grid[:, 0].tolist(), layer.spline_order
    designs = []
    for cells in np.atleast_1d(layer.grid_size):
        knots = lo + (hi - lo) / cells * np.arange(-order, cells + order + 1)
        designs.append(BSpline.design_matrix(x.flatten(), knots, order, True).toarray())
    design = np.hstack(designs)
    return rms(design @ np.linalg.lstsq(design, target, rcond=rcond)[0] - target)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.mark.parametrize("extrapolation", ["fade", "constant", "linear"])
@pytest.mark.parametrize(
    ("num_basis", "order", "outputs"),
    [(8, 3, 2), (8, 3, 12), (12, 5, 1), (6, 1, 1), (7, 2, 1), ((4, 8, 16), 3, 2), (520, 3, 2)],
)
def test_the_fit_is_as_good_as_least_squares(extrapolation, num_basis, order, outputs):
    keywords = {"num_basis": num_basis, "spline_order": order, "extrapolation": extrapolation}
    sam = randomized(kasam.SAM(1, outputs, dtype=torch.float64, **keywords)).requires_grad_(False)
    x = 1.1 * torch.rand(1500, 1).double() - 0.05
    target = sam(x).numpy()
    kasam.fit_range(sam, x)
    assert sam.grid.flatten().tolist() == [x.min(), x.max()]
    assert rms(sam(x).numpy() - target) <= 1.02 * best_error(sam, x.numpy(), target)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("num_basis", [8, 13])
def test_data_with_thin_tails_gets_the_least_squares_fit(num_basis, skewed):
    for _ in range(6):
        sam = kasam.SAM(1, 4, num_basis=num_basis, grid_range=(-1, 1), extrapolation="fade")
        randomized(sam.double()).requires_grad_(False)
        x = torch.randn(1000, 1).double()
        x = x.exp() if skewed else x
        target = sam(x).numpy()
        kasam.fit_range(sam, x)
        assert rms(sam(x).numpy() - target) <= 1.02 * best_error(sam, x.numpy(), target, 1e-10)


def test_kasam_keeps_the_whole_sigmoid_for_its_outer_functions():
    model, x = kasam.KASAM(2), 4 * torch.rand(200, 2) - 2
    kasam.fit_range(nn.Sequential(model), x)
    assert torch.equal(model.inner.grid[1].float(), x.amax(0))
    train(model, torch.optim.Adam(model.parameters(), 0.05), x, 5)
    assert kasam.out_of_range(model, x) == {"inner": 0, "outer": 0}


@every_model
def test_a_range_inside_one_cell_loses_nothing(kind):
    model, x = build(kind)
    x = 0.05 + 0.005 * x
    expected = model(x)
    kasam.fit_range(model, x)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-4)
    assert layers_of(model)[0].grid.diff(dim=0).max() < 0.1


@every_model
def test_no_input_is_outside_afterwards_and_a_second_fit_changes_nothing(kind):
    model, x = build(kind, dtype=torch.float32)
    kasam.fit_range(model, 4 * x + 3)
    assert set(kasam.out_of_range(model, 4 * x + 3).values()) == {0}
    before = snapshot(model)
    kasam.fit_range(model, 4 * x + 3)
    assert_unchanged(model, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("rows", [1, 2, 300])
@pytest.mark.parametrize("grid_size", [5, 600])
def test_constant_and_binary_columns_and_few_rows(dtype, rows, grid_size):
    layer = randomized(kasam.SplineLinear(5, 3, grid_size=grid_size, dtype=dtype))
    steps = torch.arange(rows)
    columns = [steps * 0, steps * 0 + 0.7, steps % 2, steps % 2 * 1e-30, (steps % 3) * 0.4 - 0.3]
    x = torch.stack(columns, 1).to(dtype)
    expected = layer(x)
    kasam.fit_range(layer, x)
    torch.testing.assert_close(
        layer(x), expected, rtol=0, atol=max(1e-4, 8 * torch.finfo(dtype).eps)
    )
    assert layer.spline_weight.abs().max() < 10
    assert layer.grid[:, 0].tolist() == [-1, 1]


def test_between_sparse_data_the_old_function_stays():
    layer = kasam.SplineActivation(1, grid_size=20, base_activation=None, grid_range=(-4, 4))
    kasam.fit_range(layer, torch.tensor([[0.0], [1.0]]))
    x = torch.linspace(0, 1, 50).unsqueeze(1)
    torch.testing.assert_close(layer(x), x)


@pytest.mark.parametrize("num_basis", [8, (4, 8, 16, 32)])
def test_thin_data_does_not_make_the_curves_swing(num_basis):
    sam = randomized(kasam.SAM(20, 2, num_basis=num_basis, grid_range=(-1, 1)))
    largest = sam.spline_weight.abs().max()
    kasam.fit_range(sam, torch.randn(60, 20))
    assert sam.spline_weight.abs().max() < 32 * largest


def test_a_layer_that_feeds_itself_holds_its_new_inputs():
    (layer,), x = stack(6, 6), torch.randn(50, 6).double()
    layer.spline_weight.data *= 5
    model = nn.Sequential(layer, layer, layer)
    kasam.fit_range(model, x)
    assert kasam.out_of_range(model, x) == {"0": 0}


def test_a_large_constant_gets_a_range_that_float32_can_resolve():
    layer, x = kasam.SplineLinear(1, 1), torch.full((4, 1), 1e12)
    kasam.fit_range(layer, x)
    assert layer.grid[0].float() < x[0] < layer.grid[1].float()


def test_margin():
    layer = kasam.SplineLinear(1, 1)
    kasam.fit_range(layer, torch.tensor([[2.0], [6.0]]), margin=0.25)
    assert layer.grid.flatten().tolist() == [1, 7]


def test_a_layer_called_twice_spans_both_calls_and_later_layers_see_its_fit():
    first, shared, last = stack(2, 2, 2, 1)
    model, x = nn.Sequential(first, Twice(shared), last), 3 * torch.randn(99, 2).double()
    kasam.fit_range(model, x)
    hidden = first(x)
    torch.testing.assert_close(shared.grid, torch.stack([hidden.amin(0), hidden.amax(0) + 5]))
    assert set(kasam.out_of_range(model, x).values()) == {0}


def test_tied_layers_get_one_range():
    first, second = stack(1, 1, 1)
    second.spline_weight = first.spline_weight

    class Both(nn.ModuleList):
        def forward(self, x, shift):
            return first(x) + second(x + shift)

    model, x = Both([first, second]), torch.tensor([[0.0], [0.25]]).double()
    expected = model(x, 0.5)
    kasam.fit_range(model, x, shift=0.5)
    assert first.grid.flatten().tolist() == second.grid.flatten().tolist() == [0, 0.75]
    torch.testing.assert_close(model(x, 0.5), expected)


def test_periodic_and_unused_layers_stay():
    model, x = build("linear", extrapolation="periodic")
    model.unused = kasam.SplineLinear(1, 1)
    before = snapshot(model)
    kasam.fit_range(model, 5 * x)
    assert_unchanged(model, before)


def test_the_run_leaves_no_trace():
    norm, layer = nn.BatchNorm1d(2), kasam.SplineLinear(2, 1)
    model = nn.Sequential(nn.ReLU(inplace=True), norm, nn.Dropout(), layer)
    x = 100 * torch.randn(64, 2)
    original, statistics, random = x.clone(), snapshot(norm), torch.get_rng_state()
    kasam.fit_range(model, x)
    assert_unchanged(norm, statistics)
    assert torch.equal(x, original) and torch.equal(torch.get_rng_state(), random)
    assert layer.grid.abs().max() < 20  # as training normalises it


def test_a_compiled_model_is_seen_into():
    model, x = build("linear")
    compiled = torch.compile(nn.Sequential(model), backend="eager")
    with torch.no_grad():
        compiled(x)
    kasam.fit_range(compiled, x)
    assert torch.equal(model.grid[1], x.amax(0))


@pytest.mark.parametrize(("value", "name"), [(torch.nan, "NaN"), (torch.inf, "an infinity")])
def test_data_that_is_not_finite_is_refused_by_name(value, name):
    model, x = stack(3, 2, 1), torch.randn(9, 3).double()
    x[4, 2] = value
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"layer '0' has {name} in feature 2"):
        kasam.fit_range(model, x)
    assert_unchanged(model, before)


def test_a_failure_at_a_later_layer_undoes_the_earlier_ones():
    model = stack(3, 2, 1)
    model[1].spline_weight.data[0, 0, 0] = torch.nan
    before = snapshot(model)
    with pytest.raises(ValueError, match="weights of layer '1' are not finite"):
        kasam.fit_range(model, torch.randn(9, 3).double())
    assert_unchanged(model, before)


def test_bad_arguments():
    layer = kasam.SplineLinear(2, 1)
    with pytest.raises(ValueError, match="no data reaches"):
        kasam.fit_range(layer, torch.empty(0, 2))
    with pytest.raises(ValueError, match="expected 2 input features"):
        kasam.fit_range(layer, torch.zeros(4, 3))
    with pytest.raises(ValueError, match="margin"):
        kasam.fit_range(layer, torch.zeros(4, 2), margin=-1)
