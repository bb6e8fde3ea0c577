import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import kasam
from tool_cases import build, every_model, stack

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def test_importing_kasam_reaches_the_plots_without_matplotlib():
    program = (
        f"import sys; sys.path[:0] = {sys.path}; import kasam; kasam.plot.edges; "
        "kasam.convert.from_pykan; assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_bases_sum_to_one_on_the_range():
    ax = Figure().subplots()
    assert kasam.plot.bases(kasam.SplineLinear(2, 1, grid_range=(2, 4)), 1, ax=ax) is ax
    x = np.linspace(2, 4, 9)
    assert len(ax.lines) == 8
    assert sum(np.interp(x, *line.get_data()) for line in ax.lines) == pytest.approx(1, abs=1e-3)


def test_a_fine_grid_shows_some_bases_at_their_full_height():
    ax = kasam.plot.bases(kasam.SAM(1, num_basis=100_000), max_bases=5)
    assert ax.get_title().startswith("5 of 100000")
    assert [line.get_ydata().max() for line in ax.lines[1:-1]] == pytest.approx([2 / 3] * 3)


@every_model
def test_edges_of_every_kind_of_layer(kind):
    model, x = build(kind)
    figure = Figure()
    assert kasam.plot.edges(model, x, max_edges=2, figure=figure) is figure
    assert [len(ax.lines) for ax in figure.axes] == [1, 1]


def test_a_wide_layer_shows_its_strongest_edge_first():
    layer = kasam.SplineConv1d(40, 60, 3, groups=2)
    layer.spline_weight.data[7, 2, :, 41] = 5
    first = kasam.plot.edges(layer, max_edges=2).axes[0]
    assert first.get_title() == "27 → 41, tap (2,)"
    expected = kasam.curves(layer).y[:, 27, 2, 11]
    np.testing.assert_allclose(first.lines[0].get_ydata(), expected, rtol=1e-5)


def test_shape_functions_are_named_ranked_and_centred():
    sam, x = kasam.SAM(3, 2, num_basis=5, spline_order=1), np.random.default_rng(0).random((99, 3))
    sam.spline_weight.data[:, :, 1] = torch.tensor([[1.0], [0], [-3]]) * torch.linspace(0, 1, 5)
    figure = kasam.plot.shape_functions(sam, x, feature_names="abc", output=1, max_features=2)
    assert [ax.get_xlabel() for ax in figure.axes] == ["c", "a"]
    places, heights = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(heights, -3 * (places - x[:, 2].mean()), atol=1e-5)
    assert len(figure.axes[0].collections) == 1  # the histogram
    figure.canvas.draw()


def test_a_constant_feature_outside_its_range_has_no_effect():
    sam = kasam.SAM(1, num_basis=5, spline_order=1, extrapolation="linear")
    sam.spline_weight.data[0, :, 0] = torch.linspace(0, 1, 5)
    (ax,) = kasam.plot.shape_functions(sam, torch.full((9, 1), 3.0)).axes
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[3, 0]], atol=1e-5)


def test_the_diagram_leaves_out_pruned_edges():
    model = stack(2, 3, 1)
    model[0].set_edge_mask(torch.eye(2, 3).bool())
    ax = kasam.plot.network(model, feature_names=["u", "v"])
    assert [text.get_text() for text in ax.texts] == ["u", "v", "0", "1", "2", "y0"]
    assert len(ax.collections) == 2 + 3


def test_the_diagram_of_a_wide_network_keeps_its_strongest_path():
    model = stack(100, 50, 30)
    model[0].base_weight.data[17, 63] = model[1].base_weight.data[21, 17] = 1000
    ax = kasam.plot.network(model, torch.randn(20, 100).double(), max_units=3, max_edges=4)
    assert {"x63", "17", "y21", "3 of 100", "4 of 5,000\nedges"} <= {
        text.get_text() for text in ax.texts
    }
    assert len(ax.collections) == 8


def test_the_diagram_of_kasam_has_its_direct_branch():
    ax = kasam.plot.network(kasam.KASAM(2))
    assert sum(line.get_linestyle() == "--" for line in ax.lines) == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match="feature_names must have 2 names"):
        kasam.plot.shape_functions(kasam.SAM(2), feature_names=["a"])
    with pytest.raises(ValueError, match="one SAM or SplineLinear"):
        kasam.plot.shape_functions(kasam.KASAM(2))
    with pytest.raises(ValueError, match="is a SplineConv1d"):
        kasam.plot.network(kasam.SplineConv1d(1, 1, 1))
