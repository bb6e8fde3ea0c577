"""Seeded cases that any back end must answer as the float64 reference does."""

import dataclasses
import random

import torch

import kasam_ops
from kasam.accuracy import TOLERANCE, relative_error
from kasam_ops.spec import EXTRAPOLATIONS


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of `spline_linear` or, with a `kernel`, of `spline_conv`. Sizes are per group."""

    rows: int = 19
    inputs: int = 5
    outputs: int = 7
    densities: tuple = (8,)
    order: int = 3
    extrapolation: str = "fade"
    derivative: int = 0
    groups: int = 1
    base: bool = True
    bias: bool = True
    per_feature: bool = False
    strided: bool = False
    crowded: bool = False
    dtype: torch.dtype = torch.float32
    size: tuple = ()
    kernel: tuple = ()
    stride: tuple = ()
    padding: tuple = ()
    dilation: tuple = ()
    seed: int = 0

    def tensors(self):
        """x, weight, base_weight and bias, rounded to the dtype but held in float64."""
        generator = torch.Generator().manual_seed(self.seed)

        def draw(*shape):
            return torch.randn(shape, generator=generator).to(self.dtype).double()

        x = draw(self.rows, self.groups * self.inputs, *self.size)
        if self.crowded:
            x = torch.where(x.abs() < 1.5, 0.125, x)
        outputs = self.groups * self.outputs
        weight = draw(self.inputs, *self.kernel, sum(self.densities), outputs)
        base = draw(outputs, self.inputs, *self.kernel) if self.base else None
        return x, weight, base, draw(outputs) if self.bias else None

    def apply(self, x, weight, base, bias):
        grid_range = (-1.25, 1.0)
        if self.per_feature:
            shift = torch.arange(x.shape[1], device=x.device) % 5 / 8
            grid_range = (shift - 1.5, 1 + 2 * shift)
        keywords = {
            "grid_range": grid_range,
            "spline_order": self.order,
            "extrapolation": self.extrapolation,
            "derivative": self.derivative,
            "groups": self.groups,
            "base_weight": base,
            "bias": bias,
        }
        if not self.kernel:
            return kasam_ops.spline_linear(x, weight, num_basis=self.densities, **keywords)
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return kasam_ops.spline_conv(x, weight, **geometry, **keywords)

    def results(self, backend, device, dtype, second_order):
        """y and its gradients by name; with `second_order`, the gradients' gradients too."""
        generator = torch.Generator().manual_seed(self.seed + 1)

        def place(tensor):
            tensor = tensor.to(device, dtype)
            if self.strided:
                reverse = list(range(tensor.dim()))[::-1]
                tensor = torch.stack([tensor.permute(reverse)] * 2, -1)[..., 0].permute(reverse)
            return tensor

        def cotangent(like):
            return place(torch.randn(like.shape, generator=generator).to(self.dtype))

        tensors = [
            None if each is None else place(each).requires_grad_() for each in self.tensors()
        ]
        names = ("x", "weight", "base", "bias")
        leaves = {name: each for name, each in zip(names, tensors, strict=True) if each is not None}
        with kasam_ops.use_backend(backend):
            y = self.apply(*tensors)
        upstream = cotangent(y).requires_grad_(second_order)
        first = torch.autograd.grad(y, list(leaves.values()), upstream, create_graph=second_order)
        results = {"y": y} | {f"d {name}": each for name, each in zip(leaves, first, strict=True)}
        if second_order:
            leaves["upstream"] = upstream
            total = sum((each * cotangent(each)).sum() for each in first)
            second = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            results |= {f"dd {name}": each for name, each in zip(leaves, second, strict=True)}
        return results


def check(case, backend, device="cpu", second_order=False):
    """Asserts that the back end's values and gradients are the reference's."""
    expected = case.results("reference", "cpu", torch.float64, second_order)
    actual = case.results(backend, device, case.dtype, second_order)
    for name, value in expected.items():
        assert actual[name].dtype == case.dtype, (name, case)
        error = relative_error(actual[name], value)
        assert error <= TOLERANCE[case.dtype], (name, error, case)


def random_case(seed, rows=(1, 2, 19, 70), inputs=(1, 3, 17), outputs=(1, 2, 3, 5, 16, 37, 70)):
    """A linear case that mixes every option."""
    pick = random.Random(seed).choice
    order = pick([0, 1, 2, 3, 3, 3, 4, 5])
    extrapolation = pick(EXTRAPOLATIONS)
    fewest = 3 if extrapolation == "periodic" else order + 1
    return Case(
        rows=pick(rows),
        inputs=pick(inputs),
        outputs=pick(outputs),
        densities=tuple(fewest + pick([0, 1, 4, 9, 26]) for _ in range(pick([1, 1, 1, 3]))),
        order=order,
        extrapolation=extrapolation,
        derivative=pick([0, 0, 0, 1, 2]),
        groups=pick([1, 1, 3]),
        base=pick([True, False]),
        bias=pick([True, False]),
        per_feature=pick([True, False]),
        strided=pick([True, False, False]),
        crowded=pick([True, False, False]),
        dtype=pick([torch.float32, torch.float32, torch.float64]),
        seed=seed,
    )


def random_conv_case(seed, rows=(1, 3), inputs=(1, 2, 5), outputs=(1, 3, 8, 20)):
    """A convolution over one to three axes that mixes every option."""
    case = random_case(seed, rows, inputs, outputs)
    pick = random.Random(-seed - 1).choice
    axes = range(pick([1, 2, 2, 3]))
    kernel = tuple(pick([1, 2, 3, 4][: 6 - len(axes)]) for _ in axes)
    dilation = tuple(pick([1, 1, 2]) for _ in axes)
    return dataclasses.replace(
        case,
        densities=case.densities[:1],
        size=tuple(dilation[axis] * (kernel[axis] - 1) + pick([1, 2, 5]) for axis in axes),
        kernel=kernel,
        stride=tuple(pick([1, 1, 2, 3]) for _ in axes),
        padding=tuple(pick([0, 1, 2]) for _ in axes),
        dilation=dilation,
    )
