import torch

import kasam
from public_layers import LAYERS

# A base class, a wrapper of the user's own model, and a stack of listed layers and BatchNorm.
NOT_LAYERS = {kasam.SplineLayer, kasam.LocalCorrection, kasam.KARA}


def test_every_public_layer_is_in_the_list():
    classes = [each for each in map(vars(kasam).get, kasam.__all__) if isinstance(each, type)]
    modules = {each for each in classes if issubclass(each, torch.nn.Module)}
    assert {type(layer.construct()) for layer in LAYERS.values()} == modules - NOT_LAYERS
