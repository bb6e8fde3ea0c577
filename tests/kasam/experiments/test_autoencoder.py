import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kasam.data import Split
from kasam.experiments.autoencoder import evaluation
from kasam.experiments.autoencoder.cells import PUBLISHED, TABLES, Cell, Settings
from kasam.experiments.autoencoder.processes import Processes
from kasam.experiments.autoencoder.training import Trainer

CPU = torch.device("cpu")
SMALL = Settings(epochs=4, batch_size=8, encoder_widths=(2,), decoder_widths=(4,), mu=(1, 0, 1, 0))


def noise(count):
    return Split(torch.randint(256, (count, 4, 6), dtype=torch.uint8), torch.arange(count) % 10)


def new_trainer(count, sparsity=0.01):
    torch.manual_seed(0)
    model = Cell().build((1, 4, 6), SMALL)
    return Trainer(model, noise(count).images, sparsity, SMALL, Processes(CPU))


def test_the_probe_is_scikit_learns_logistic_regression():
    labels = torch.arange(400) % 10
    codes = (torch.randn(10, 5)[labels] + torch.randn(400, 5)) * torch.tensor([1, 9, 0.1, 3, 0]) + 2
    oracle = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=1000))
    expected = oracle.fit(codes[:300].double(), labels[:300]).predict_proba(codes[300:].double())
    found = evaluation.linear_probe(codes[:300], labels[:300], codes[300:]).softmax(1)
    assert found.numpy() == pytest.approx(expected, abs=2e-3)


def test_the_error_is_per_pixel_over_all_held_out_images():
    model, held_out = Cell().build((1, 4, 6), SMALL), noise(1100)
    scores = evaluation.scores(model, noise(20), held_out, CPU)
    x = held_out.images.unsqueeze(1) / 255
    assert scores["mse"] == pytest.approx((model.eval()(x) - x).square().mean().item(), rel=1e-5)


def test_an_interpolation_runs_from_one_class_to_another():
    grids = evaluation.pictures(Cell().build((1, 4, 6), SMALL), noise(20), CPU)
    blends = grids["interpolation"].transpose(0, 1)
    torch.testing.assert_close(blends[[0, -1]], grids["originals"])
    torch.testing.assert_close(blends[[1, -2]], grids["reconstructions"])


def test_an_epoch_has_every_image_once_and_the_rate_falls_on_a_cosine():
    trainer, orders, rates = new_trainer(20), set(), []
    for _ in range(SMALL.epochs):
        orders.add(order := tuple(torch.cat(trainer.batches()).tolist()))
        assert sorted(order) == list(range(20))
        trainer.epoch()
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert len(orders) == SMALL.epochs
    assert rates == pytest.approx([8.5355e-4, 5e-4, 1.4645e-4, 0], abs=1e-8)


def test_a_batch_too_small_to_normalise_is_left_out():
    assert new_trainer(17).steps == 2
    with pytest.raises(ValueError, match="needs two images"):
        new_trainer(1)


def test_the_penalty_shrinks_the_coefficients():
    free, penalised = new_trainer(80, 0), new_trainer(80, 1000)
    for trainer in (free, penalised):
        trainer.epoch()
    sizes = [each.model.decoder[0].spline_weight.abs().mean() for each in (free, penalised)]
    assert sizes[1] < 0.8 * sizes[0]


def test_the_tables_hold_the_papers_thirty_cells():
    assert {cell for table in TABLES.values() for cell in table} == set(PUBLISHED)
    assert len(PUBLISHED) == 30
