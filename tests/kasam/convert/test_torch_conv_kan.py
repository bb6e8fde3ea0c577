import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kasam.convert import from_torch_conv_kan
from kasam_ops.reference import dense_basis


class Foreign(nn.Module):
    """torch-conv-kan's layout and formula, from stock convolutions."""

    def __init__(self, sizes, kernel, groups=1, norm=None, **geometry):
        super().__init__()
        conv = getattr(nn, f"Conv{len(kernel)}d")
        norm = norm or getattr(nn, f"InstanceNorm{len(kernel)}d")
        inputs, outputs = (size // groups for size in sizes)
        for name, make in {
            "base_conv": lambda: conv(inputs, outputs, kernel, bias=False, **geometry),
            "spline_conv": lambda: conv(8 * inputs, outputs, kernel, bias=False, **geometry),
            "layer_norm": lambda: norm(outputs),
            "prelus": nn.PReLU,
        }.items():
            self.add_module(name, nn.ModuleList(make() for _ in range(groups)))
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        outputs = []
        for part, base, spline, norm, prelu in zip(
            x.chunk(len(self.prelus), 1), *self.children(), strict=True
        ):
            bases = dense_basis(part, 8).movedim(-1, 2).flatten(1, 2)
            outputs.append(prelu(norm(base(F.gelu(part)) + spline(bases))))
        return torch.cat(outputs, 1)


@pytest.mark.parametrize("kernel", [(3,), (2, 3), (2, 1, 2)])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_layer(kernel, groups):
    geometry = {"stride": 2, "padding": 1, "dilation": 2}
    foreign = Foreign((4, 6), kernel, groups, **geometry)
    x = 2 * torch.randn(2, 4, *(7, 8, 5)[: len(kernel)])
    state = {f"module.{key}": value for key, value in foreign.state_dict().items()}
    model = from_torch_conv_kan(state, kernel_size=kernel, input_dim=4, **geometry)
    torch.testing.assert_close(model(x), foreign(x), rtol=0, atol=1e-5)


def test_batch_norm_and_dropout():
    foreign, x = Foreign((4, 6), (3, 3), 2, nn.BatchNorm2d), torch.randn(3, 4, 6, 6)
    foreign(x)
    with pytest.raises(ValueError, match="pass its class as norm_layer"):
        from_torch_conv_kan(foreign.state_dict())
    model = from_torch_conv_kan(foreign.state_dict(), norm_layer=nn.BatchNorm2d, dropout=0.5)
    torch.testing.assert_close(model.eval()(x), foreign.eval()(x))
    assert model.dropout.p == 0.5


def test_a_stack_and_a_part_of_a_model():
    first, second = Foreign((2, 4), (3, 3), padding=1), Foreign((4, 2), (3, 3), stride=2, padding=1)
    x, stack = torch.randn(2, 2, 8, 8), nn.Sequential(first, second)
    model = from_torch_conv_kan(stack.state_dict(), padding=1, layers=[{}, {"stride": 2}])
    torch.testing.assert_close(model(x), stack(x), rtol=0, atol=1e-5)
    state = nn.Sequential(first, nn.MaxPool2d(2), second).state_dict()
    with pytest.raises(ValueError, match="does not say what runs around"):
        from_torch_conv_kan(state)
    torch.testing.assert_close(from_torch_conv_kan(state, prefix="0", padding=1)(x), first(x))


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"grid_size": 6}, ValueError, "grid_size=6, but the state dict has 5"),
        ({"strides": 2}, TypeError, "strides"),
        ({"norm_layer": nn.LayerNorm}, ValueError, "instance or batch norm"),
        ({"affine": True}, ValueError, "layer_norm.0.weight"),
    ],
)
def test_a_config_that_does_not_match(config, error, message):
    with pytest.raises(error, match=message):
        from_torch_conv_kan(Foreign((2, 2), (3, 3)).state_dict(), **config)
