import copy

import pytest
import torch
from torch import nn

import kasam


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2, bias=False))


def test_the_function_stays_everywhere_and_the_splines_learn():
    model, x = mlp().double(), torch.randn(50, 3).double() * torch.logspace(-1, 3, 50)[:, None]
    expected = model(x)
    assert kasam.replace_linear(model, grid_size=7) is model
    torch.testing.assert_close(model(x), expected)
    model(x).sum().backward()
    assert model[0].grid_size == 7 and model[2].bias is None
    assert model[0].spline_weight.grad.any() and model[2].spline_weight.grad.any()


@pytest.mark.parametrize("names", ["2", ["[2-9]"], lambda name, layer: layer.out_features == 2])
def test_choosing_layers(names):
    model = kasam.replace_linear(mlp(), names)
    assert [type(model[0]), type(model[2])] == [nn.Linear, kasam.SplineLinear]


def test_a_linear_layer_itself():
    linear, x = nn.Linear(2, 3).eval(), torch.randn(4, 2)
    layer = kasam.replace_linear(linear)
    assert isinstance(layer, kasam.SplineLinear) and not layer.training
    torch.testing.assert_close(layer(x), linear(x))


def test_sharing_tying_and_freezing_survive():
    table, head = nn.Embedding(3, 3).requires_grad_(False), nn.Linear(3, 3)
    head.weight = table.weight
    model = kasam.replace_linear(nn.Sequential(table, head, head), "1")
    assert model[1] is model[2] and model[1].base_weight is table.weight
    assert model[1].spline_weight.requires_grad and not table.weight.requires_grad


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_splines_take_effect_in_a_transformer_in_eval_mode(padded, whole):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 5, 8)
    padding = torch.arange(5).expand(2, 5) > 2 if padded else None
    original = model(x, src_key_padding_mask=padding)
    for part in [model] if whole else model.layers:
        kasam.replace_linear(part)
    model = copy.deepcopy(model)
    torch.testing.assert_close(model(x, src_key_padding_mask=padding), original)
    nn.init.normal_(model.layers[0].linear2.spline_weight)
    expected = model(x, src_key_padding_mask=padding)
    assert (expected - original).abs().max() > 0.1
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("through_the_encoder", [False, True])
def test_a_later_layer_alone_takes_the_encoders_packed_sequences(through_the_encoder):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 3).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    if through_the_encoder:
        kasam.replace_linear(model, "layers.1.*")
    else:
        kasam.replace_linear(model.layers[1])
    nn.init.normal_(model.layers[1].linear1.spline_weight)
    kasam.fit_range(model, x, src_key_padding_mask=padding)
    report = kasam.out_of_range(model, x, src_key_padding_mask=padding)
    assert report == {"layers.1.linear1": 0, "layers.1.linear2": 0}
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        found = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(found[~padding], expected[~padding])


def test_hooks_that_shape_the_function_survive():
    model, x = mlp(), torch.randn(4, 3)
    model[0].register_forward_pre_hook(lambda _, args, kwargs: ((-args[0],), {}), with_kwargs=True)
    handle = model[2].register_forward_hook(lambda _, args, y: 2 * y)
    expected = model(x)
    torch.testing.assert_close(kasam.replace_linear(model)(x), expected)
    handle.remove()
    torch.testing.assert_close(model(x), expected / 2)


def test_a_layer_in_place_of_its_name_is_refused():
    model = mlp()
    for names in (model[0], [model[0]]):
        with pytest.raises(TypeError, match="names or patterns, got Linear"):
            kasam.replace_linear(model, names)


def test_a_compiled_transformer_layer_in_eval_mode():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    x = torch.randn(2, 5, 8)
    nn.init.normal_(kasam.replace_linear(layer).linear1.spline_weight)
    expected = layer(x)
    with torch.no_grad():
        compiled = torch.compile(layer.eval(), backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), expected)


def test_a_refusal_changes_nothing():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    for arguments, message in [
        ({"names": ["linear1", "self_attn.out_proj"]}, "never calls it"),
        ({"names": ["linear1", "linear3"]}, "'linear3' matches none"),
        ({"grid_range": (torch.zeros(8), torch.ones(8))}, "each of 16 features"),
        ({"names": []}, "no nn.Linear layer was chosen"),
    ]:
        with pytest.raises(ValueError, match=message):
            kasam.replace_linear(model, **arguments)
        assert type(model.linear1) is nn.Linear
