import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kasam import SAM, AwayFrom, PseudoRehearsal, UniformSampler


def test_the_loss_is_the_papers_functional():
    model = nn.Linear(2, 1)
    x, y, z = torch.rand(7, 2), torch.rand(7, 1), torch.rand(7, 2)
    remembered = model(z).detach()
    rehearsal = PseudoRehearsal(model, lambda count: z[:count], rho=0.3)
    nn.init.normal_(model.weight)
    expected = 0.3 * (model(x) - y).abs().mean() + 0.7 * (model(z) - remembered).abs().mean()
    loss = rehearsal.loss(model, x, y, F.l1_loss)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(each, model.weight) for each in (loss, expected)]
    torch.testing.assert_close(*gradients)


def test_each_step_has_fresh_samples():
    model = nn.Linear(2, 1)
    rehearsal = PseudoRehearsal(model, UniformSampler(2), rho=0)
    nn.init.normal_(model.weight)
    x, y = torch.rand(5, 2), torch.rand(5, 1)
    assert rehearsal.loss(model, x, y) != rehearsal.loss(model, x, y)


def test_the_copy_is_frozen_and_the_model_is_not():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    rehearsal = PseudoRehearsal(model, UniformSampler(2))
    z = torch.rand(9, 2)
    before = rehearsal.frozen(z)
    rehearsal.loss(model, torch.rand(9, 2), torch.rand(9, 1)).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(rehearsal.frozen(z), before)
    assert not before.requires_grad
    assert model.training
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("rho", [0, 0.25, 1])
def test_the_mixed_set_holds_new_rows_and_labelled_samples(rho):
    model = nn.Linear(2, 1, dtype=torch.float64)
    x = 2 + torch.rand(50, 2, dtype=torch.float64)
    mixed_x, mixed_y = PseudoRehearsal(model, UniformSampler(2), rho).mix(x, x[:, :1] * 7, 4000)
    new = mixed_x[:, 0] >= 2
    assert new.double().mean() == pytest.approx(rho, abs=0.02)
    torch.testing.assert_close(mixed_y, mixed_x[:, :1].mul(7).where(new[:, None], model(mixed_x)))


def test_generators_make_the_mix_repeatable():
    def mix():
        generator = torch.Generator().manual_seed(1)
        sampler = UniformSampler(2, generator=generator)
        return PseudoRehearsal(SAM(2), sampler, generator=generator).mix(x, y)

    x, y = torch.rand(20, 2), torch.rand(20, 1)
    assert all(map(torch.equal, mix(), mix()))


def test_a_classifier_of_images():
    model = nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten())
    x, y = torch.full((30, 1, 4, 4), 2.0), torch.full((30,), 2)
    sampler = UniformSampler((1, 4, 4))
    with pytest.raises(TypeError, match="to_target"):
        PseudoRehearsal(model, sampler).loss(model, x, y, F.cross_entropy)
    hard = PseudoRehearsal(model, sampler, rho=0, to_target=lambda logits: logits.argmax(1))
    mixed_x, mixed_y = hard.mix(x, y)
    assert torch.equal(mixed_y, model(mixed_x).argmax(1))
    soft = PseudoRehearsal(model, sampler, rho=0, to_target=lambda logits: logits.softmax(1))
    soft.loss(model, x, y, F.cross_entropy).backward()
    assert model[0].weight.grad.abs().max() < 1e-6  # it already agrees with its copy


def test_rehearsal_prevents_forgetting():
    def drift(rho):
        model = SAM(2, num_basis=16)
        rehearsal = PseudoRehearsal(model, UniformSampler(2), rho)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(60):
            optimizer.zero_grad()
            rehearsal.loss(model, 0.45 + 0.1 * torch.rand(64, 2), torch.ones(64, 1)).backward()
            optimizer.step()
        return model(torch.tensor([0.5, 0.1])).abs().item()

    assert drift(0.1) < 0.6 * drift(1)


def test_the_uniform_sampler_fills_each_features_range():
    samples = UniformSampler(2, [-1, 10], [1, 14])(20_000)
    quantiles = samples.quantile(torch.tensor([0, 0.25, 1]), dim=0)
    expected = torch.tensor([[-1, 10], [-0.5, 11], [1, 14]])
    torch.testing.assert_close(quantiles, expected, atol=0.05, rtol=0)


def test_samples_avoid_a_ring_but_not_its_hole():
    def radius(points):
        return (points - 0.5).norm(dim=1)

    x = torch.rand(40_000, 2)
    x = x[(radius(x) > 0.2) & (radius(x) < 0.4)]
    distance = radius(AwayFrom(UniformSampler(2), x)(5000))
    assert len(distance) == 5000
    assert not ((distance > 0.21) & (distance < 0.39)).any()
    assert (distance < 0.15).float().mean() > 0.08


def test_samples_avoid_data_with_many_features_and_a_constant_one():
    x = torch.rand(100, 300).index_fill(1, torch.tensor([4]), 0.5)
    pool = torch.cat([x, x + 2])
    samples = AwayFrom(lambda count: pool[torch.randint(200, (count,))], x)(64)
    assert samples.shape == (64, 300)
    assert (samples >= 2).all()


X, Y = torch.rand(4, 2), torch.rand(4, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2), rho=1.5), "rho"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(3)).mix(X, Y), "sampler"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).mix(X, Y[:3]), "4 and 3"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).mix(X, Y[:, 0]), "reshape y"),
        (lambda: UniformSampler(2, 1, 0), "lo <= hi"),
        (lambda: UniformSampler(2, [0, 0, 0]), "lo and hi"),
        (lambda: AwayFrom(UniformSampler(2), X / 0), "finite"),
        (lambda: AwayFrom(UniformSampler(3), X)(1), "2 features"),
        (lambda: AwayFrom(UniformSampler(2), torch.eye(2))(1), "nothing to rehearse"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
