import pytest
import torch
from torch import nn

from kasam import KASAM, LocalCorrection


def test_it_starts_as_the_model_and_leaves_that_alone():
    model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(), nn.Linear(5, 2))
    x = torch.rand(4, 6, 3)
    corrected = LocalCorrection(model, x).train()
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(corrected(x), model.eval()(x))


def test_it_learns_a_patch_and_changes_nothing_outside_its_support():
    model = KASAM(2)
    x = 0.4 + 0.2 * torch.rand(500, 2)
    y = 1 + 5 * (x[:, :1] - x[:, 1:])
    corrected = LocalCorrection(model, x, num_basis=16)
    optimizer = torch.optim.Adam(corrected.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (corrected(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.05 * y.var()

    lo, hi = corrected.support
    reach = 3 * 0.2 / 13
    torch.testing.assert_close(lo, torch.full((2,), 0.4 - reach), atol=0.003, rtol=0)
    everywhere = torch.rand(5000, 2)
    changed = (corrected(everywhere) != model(everywhere)).squeeze(1)
    inside = ((everywhere > lo) & (everywhere < hi)).all(1)
    assert not changed[~inside].any()
    assert changed[inside].float().mean() > 0.95


def test_nested_corrections_load_with_their_regions():
    def build(x):
        model = KASAM(2)
        for shift in (0, 0.5):
            model = LocalCorrection(model, x + shift)
            nn.init.normal_(model.head.weight)
        return model

    saved, loaded = build(0.4 * torch.rand(9, 2)), build(torch.eye(2))
    loaded.load_state_dict(saved.state_dict())
    x = torch.rand(200, 2)
    assert torch.equal(loaded(x), saved(x))
    assert all(map(torch.equal, loaded.support, saved.support))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(0, 2), "rows of features"),
        (torch.tensor([[0.0, 1.0], [1.0, torch.nan]]), "finite"),
        (torch.tensor([[0.0, 1.0], [1.0, 1.0]]), r"constant in features \[1\]"),
    ],
)
def test_inputs_without_a_region_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        LocalCorrection(KASAM(2), x)


def test_a_model_of_images_is_refused():
    model = nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten())
    with pytest.raises(ValueError, match=r"gave shape \(2, 3\) for \(2, 1, 4, 4\)"):
        LocalCorrection(model, torch.rand(9, 1, 4, 4))


def test_it_learns_with_many_features_in_float64_around_batch_norm():
    model = nn.Sequential(nn.Linear(32, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    x = torch.rand(4000, 32, dtype=torch.float64)
    corrected = LocalCorrection(model, x).train()
    y = corrected(x).detach() + 1
    optimizer = torch.optim.Adam(corrected.parameters(), lr=0.01)
    for rows in torch.randint(3500, (60, 100)):
        optimizer.zero_grad()
        nn.functional.l1_loss(corrected(x[rows]), y[rows]).backward()
        optimizer.step()
    assert nn.functional.l1_loss(corrected(x[3500:]), y[3500:]) < 0.12
    torch.testing.assert_close(corrected.model.state_dict(), model.state_dict())
