import pytest
import torch

from kasam import AwayFrom, UniformSampler

X = torch.rand(4, 2)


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


def test_rejecting_images_takes_bounded_memory(monkeypatch):
    def sampler(count):
        assert count <= 16
        return torch.rand(count, 256, 256)

    monkeypatch.setattr(AwayFrom, "_MOST_FAILED_DRAWS", 5)
    black_and_white = torch.arange(2.0).view(2, 1, 1).expand(2, 256, 256)
    with pytest.raises(ValueError, match="more cells than 1"):
        AwayFrom(sampler, black_and_white)(4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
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


def test_inputs_to_avoid_must_be_a_tensor():
    with pytest.raises(TypeError, match="x must be a tensor"):
        AwayFrom(UniformSampler(2), X.numpy())
