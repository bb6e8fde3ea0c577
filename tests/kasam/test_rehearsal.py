import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from kasam import SAM, PseudoRehearsal, UniformSampler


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
        PseudoRehearsal(model, sampler).mix(x, y)
    hard = PseudoRehearsal(model, sampler, rho=0, to_target=lambda logits: logits.argmax(1))
    mixed_x, mixed_y = hard.mix(x, y)
    assert torch.equal(mixed_y, model(mixed_x).argmax(1))
    soft = PseudoRehearsal(model, sampler, rho=0, to_target=lambda logits: logits.softmax(1))
    soft.loss(model, x, y, F.cross_entropy).backward()
    assert model[0].weight.grad.abs().max() < 1e-6  # it already agrees with its copy


@pytest.mark.parametrize(
    ("criterion", "y"),
    [
        (F.cross_entropy, torch.zeros(8, dtype=torch.long)),
        (nn.CrossEntropyLoss(), torch.full((8, 3), 1 / 3)),
        (functools.partial(F.cross_entropy, reduction="sum"), torch.full((8, 3), 1 / 3)),
        (F.binary_cross_entropy_with_logits, torch.ones(8, 3)),
        (nn.BCEWithLogitsLoss(), torch.ones(8, 3)),
        (nn.HuberLoss(), torch.ones(8, 3)),
    ],
)
def test_rehearsal_alone_does_not_move_the_model(criterion, y):
    model = nn.Linear(2, 3)
    rehearsal = PseudoRehearsal(model, UniformSampler(2), rho=0)
    rehearsal.loss(model, torch.rand(8, 2), y, criterion).backward()
    assert model.bias.grad.abs().max() < 1e-5


@pytest.mark.parametrize("criterion", [F.nll_loss, nn.NLLLoss()])
def test_the_nll_loss_rehearses_the_likeliest_class(criterion):
    model, z = nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(1)), torch.randn(8, 2)
    rehearsal = PseudoRehearsal(model, lambda count: z, rho=0)
    loss = rehearsal.loss(model, torch.rand(8, 2), torch.zeros(8, dtype=torch.long), criterion)
    torch.testing.assert_close(loss, -model(z).amax(1).mean())


def test_a_model_that_torch_has_pruned():
    model = prune.l1_unstructured(nn.Linear(2, 1), "weight", 1)
    x = torch.rand(5, 2)
    before = model(x)
    rehearsal = PseudoRehearsal(model, UniformSampler(2))
    rehearsal.loss(model, x, before.detach() + 1).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(rehearsal.frozen(x), before)
    assert not torch.allclose(model(x), before)


class Brightness(nn.Module):
    """Like many image models, it takes neither an empty batch nor a whole data set."""

    def forward(self, x):
        assert len(x) <= 16
        return x.view(len(x), -1).mean(1)


@pytest.mark.parametrize("rho", [0, 1])
def test_images_are_labelled_in_batches_that_are_not_empty(rho):
    x = torch.rand(2, 256, 256)
    rehearsal = PseudoRehearsal(Brightness(), UniformSampler((256, 256)), rho)
    mixed_x, mixed_y = rehearsal.mix(x, x.mean((1, 2)), 40)
    torch.testing.assert_close(mixed_y, mixed_x.mean((1, 2)))


def test_tokens_need_a_sampler_of_integers():
    model = nn.EmbeddingBag(10, 1)
    x, y = torch.randint(10, (50, 3)), torch.rand(50, 1)
    with pytest.raises(TypeError, match="sampler of integers"):
        PseudoRehearsal(model, UniformSampler(3)).mix(x, y)
    tokens = PseudoRehearsal(model, lambda count: torch.randint(10, (count, 3)), rho=0)
    mixed_x, mixed_y = tokens.mix(x, y)
    torch.testing.assert_close(mixed_y, model(mixed_x))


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


X, Y = torch.rand(4, 2), torch.rand(4, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2), rho=1.5), "rho"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(3)).mix(X, Y), "sampler"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).mix(X, Y[:3]), "4 and 3"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).mix(X, Y[:, 0]), "reshape y"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).mix(X.numpy(), Y), "x"),
        (lambda: PseudoRehearsal(SAM(2), UniformSampler(2)).loss(SAM(2), X, Y.tolist()), "y"),
        (lambda: PseudoRehearsal(SAM(2), lambda count: X.numpy()).mix(X, Y), "sampler's result"),
        (lambda: PseudoRehearsal(nn.GRU(2, 1), UniformSampler(2)).mix(X, Y), "model's output"),
    ],
)
def test_what_is_not_a_tensor_is_named(mistake, name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        mistake()
