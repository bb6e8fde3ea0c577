import io
import itertools

import pytest
import torch
from torch import nn

import kasam
import kasam_ops
from kasam.bench import to_dense
from kasam.models.kara import DECODERS, ENCODERS, Contrast
from public_layers import assert_close, training_results

every_kind = pytest.mark.parametrize(
    ("encoder", "decoder"), [*itertools.product(ENCODERS, DECODERS)]
)


def small(shape=(2, 6, 5), **keywords):
    widths = {"encoder_widths": (2, 3), "decoder_widths": (5,), "dtype": torch.float64}
    return kasam.KARA(shape, 3, **widths | keywords), torch.rand(6, *shape, dtype=torch.float64)


def size(module):
    return sum(each.numel() for each in module.parameters())


@every_kind
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 10), (2, 1, 5)])
def test_any_image_comes_back_in_its_shape_and_every_pixel_counts(encoder, decoder, shape):
    model, x = small(shape, encoder=encoder, decoder=decoder)
    y, x_grad, *grads = training_results(model, x)
    assert model.encode(x).shape == (6, 3)
    assert y.shape == x.shape
    assert 0 < y.min() < y.max() < 1
    assert x_grad.any(0).all()
    assert all(grad.any() for grad in grads)


@every_kind
def test_each_half_is_made_of_the_layers_named(encoder, decoder):
    model, _ = small(encoder=encoder, decoder=decoder)
    first = {"sila": kasam.SILA, "la": kasam.LA, "conv": nn.Conv2d, "linear": nn.Linear}
    last = first | {"sila": kasam.LA, "conv": nn.Linear}
    for half, kind, depth in ((model.encoder, encoder, 2), (model.decoder, decoder, 1)):
        layers = [type(each) for each in half if type(each) in first.values()]
        assert layers == [first[kind]] * depth + [last[kind]]


@pytest.mark.parametrize("latent", [8, 16, 32])
def test_the_ablations_have_a_like_number_of_parameters(latent):
    def build(**kinds):
        return kasam.KARA(latent_dim=latent, device="meta", **kinds)

    kara = build()
    for encoder in ("linear", "conv"):
        model = build(encoder=encoder, decoder="linear")
        # The convolutions match the SILA layers, and the linear encoder the whole of KARA's.
        part = slice(-2 if encoder == "conv" else None)
        assert size(model.encoder[part]) == pytest.approx(size(kara.encoder[part]), rel=0.06)
        assert size(model.decoder) == pytest.approx(size(kara.decoder), rel=0.01)
        assert size(model) == pytest.approx(size(kara), rel=0.11)
    assert size(build(encoder="la")) == pytest.approx(size(kara), rel=0.2)
    assert min(build(encoder="la").encoder_widths) > latent
    assert build(encoder="conv", match_parameters=False).encoder[0].out_channels == 8


@every_kind
def test_a_half_can_be_one_layer(encoder, decoder):
    model, x = small(encoder=encoder, decoder=decoder, encoder_widths=(), decoder_widths=())
    assert model(x).shape == x.shape


@every_kind
def test_resetting_fills_a_model_from_the_meta_device(encoder, decoder):
    model, x = small(encoder=encoder, decoder=decoder)
    late = small(encoder=encoder, decoder=decoder, device="meta")[0].to_empty(device="cpu")
    model(x)
    for each in (model, late):
        torch.manual_seed(1)
        each.reset_parameters()
    torch.testing.assert_close(late.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_contrast_keeps_the_mean_and_multiplies_the_rest():
    contrast, x = Contrast(3, 4.0), torch.randn(50, 3) + 2
    y = contrast(x)
    torch.testing.assert_close(y.mean(0), x.mean(0))
    torch.testing.assert_close(y.std(0), 4 * x.std(0))
    for _ in range(200):
        contrast(x), contrast(x[:0])
    torch.testing.assert_close(contrast.eval()(x[:1]), y[:1], rtol=0, atol=1e-4)


def test_any_leading_axes_are_a_batch():
    model, x = small()
    y = model.eval()(x)
    assert_close(model(x[0]), y[0])
    assert_close(model(x.unflatten(0, (2, 3))), y.unflatten(0, (2, 3)))
    assert model(x[:0]).shape == x[:0].shape


def test_the_kernels_agree_with_the_reference_and_the_dense_basis():
    model, x = small()
    found = training_results(model, x)
    assert_close(found, training_results(to_dense(model), x))
    with kasam_ops.use_backend("reference"):
        assert_close(found, training_results(model, x))


def test_it_compiles_exports_and_reloads():
    model, x = small()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(training_results(model, x, compiled), training_results(model, x))
    y = model.eval()(x)
    assert_close(torch.export.export(model, (x,)).module()(x), y)
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh, _ = small()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(fresh.eval()(x), y)


def test_the_objective_is_equation_15():
    model, x = small()
    y = model(x)
    terms = []
    for half in (model.encoder, model.decoder):
        norms = [each.spline_weight.abs().mean(-2) for each in half if hasattr(each, "grid")]
        terms.append(sum(each.sum() for each in norms))
        terms.append(sum(torch.special.entr(each / each.sum()).sum() for each in norms))
    error = (x - y).square().sum() / len(x)
    mu = (2, 3, 5, 7)
    penalty = sum(factor * term for factor, term in zip(mu, terms, strict=True))
    assert_close(model.objective(x, y, 0.1, mu), error + 0.1 * penalty)
    assert_close(model.objective(x, y), error + 0.01 * sum(terms))
    assert_close(model.objective(x, y, 0), error)


@pytest.mark.parametrize(
    "keywords",
    [
        {"image_shape": (28, 28)},
        {"image_shape": (1, 0, 28)},
        {"latent_dim": 0},
        {"encoder": "mlp"},
        {"decoder": "sila"},
        {"encoder_widths": (8, 0)},
        {"decoder_widths": 256},
        {"grid_size": 0},
        {"output_gain": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(keywords):
    with pytest.raises((ValueError, TypeError), match=next(iter(keywords))):
        kasam.KARA(**keywords)


def test_bad_input_is_named():
    model, x = small()
    for call, message in (
        (lambda: model(x.mT), r"images must end in \(2, 6, 5\)"),
        (lambda: model.decode(x), r"codes must end in \(3,\)"),
        (lambda: model.objective(x, x[:1]), "one shape"),
        (lambda: model.objective(x, x, -1), "sparsity"),
        (lambda: model.objective(x, x, mu=(1, 1)), "mu must be four"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
