"""Copying, saving and loading, and building on the meta device."""

import copy
import io
import pickle

import pytest
import torch

from public_layers import for_every_layer


def with_moved_grids(module):
    """So that a copy which rebuilt its grid from the arguments would differ."""
    for name, buffer in module.named_buffers():
        if name.endswith("grid"):
            buffer.mul_(1.1)
    return module


@for_every_layer
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copies_are_equal_and_independent(layer, duplicate):
    module, x = with_moved_grids(layer.build()), layer.batch()
    expected, twin = module(x), duplicate(module)
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert torch.equal(twin(x), expected)


@for_every_layer
def test_state_dict_with_weights_only(layer):
    module, other, file = with_moved_grids(layer.build()), layer.build(seed=5), io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other(layer.batch()), module(layer.batch()))


@for_every_layer
def test_safetensors(layer, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    module, other = with_moved_grids(layer.build()), layer.build(seed=5)
    safetensors.save_file(module.state_dict(), tmp_path / "layer.safetensors")
    other.load_state_dict(safetensors.load_file(tmp_path / "layer.safetensors"))
    assert torch.equal(other(layer.batch()), module(layer.batch()))


def on_meta(layer):
    with torch.device("meta"):
        module = layer.construct()
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    return module


@for_every_layer
def test_shapes_on_the_meta_device(layer):
    x = layer.batch(dtype=torch.float32)
    module = on_meta(layer)
    y = module(x.to("meta"))
    y.sum().backward()
    assert y.shape == layer.construct()(x).shape
    assert all(each.grad.shape == each.shape for each in module.parameters())


@for_every_layer
def test_meta_device_then_reset_parameters(layer):
    module, built = on_meta(layer).to_empty(device="cpu"), layer.construct()
    for tensor in module.state_dict().values():
        tensor.fill_(77)
    for each in (module, built):
        torch.manual_seed(0)
        each.reset_parameters()
    torch.testing.assert_close(module.state_dict(), built.state_dict(), rtol=0, atol=0)


@for_every_layer
@pytest.mark.parametrize("assign", [False, True])
def test_meta_device_then_load(layer, assign):
    saved, x = with_moved_grids(layer.build(torch.float32)), layer.batch(dtype=torch.float32)
    module = on_meta(layer) if assign else on_meta(layer).to_empty(device="cpu")
    module.load_state_dict(saved.state_dict(), assign=assign)
    assert torch.equal(module(x), saved(x))
