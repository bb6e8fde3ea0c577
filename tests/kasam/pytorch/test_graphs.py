"""Compiling, tracing and exporting."""

import io

import pytest
import torch
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import kasam
import kasam_ops
from kasam_ops import kernels
from public_layers import (
    assert_close,
    for_every_layer,
    for_layers,
    loss_of,
    reference_results,
    training_results,
)

SINGLE = torch.float32


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_one_graph_serves_every_batch(layer, backend):
    module = layer.build(SINGLE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in ((7, "default"), (2, "fail_on_recompile"), (33, "fail_on_recompile")):
        x = layer.batch(rows, SINGLE)
        with torch.compiler.set_stance(stance):
            actual = training_results(module, x, compiled)
        assert_close(actual, reference_results(module, x), SINGLE)


@for_every_layer
def test_compile_with_dynamic_shapes(layer):
    check_one_graph_serves_every_batch(layer, "aot_eager")


@for_layers("SplineLinear", "SplineConv2d")
def test_inductor(layer):
    check_one_graph_serves_every_batch(layer, "inductor")


def test_one_graph_serves_every_image_size():
    model = torch.nn.Sequential(
        kasam.SplineConv2d(2, 3, 3, stride=2, padding=1), kasam.SplineActivation(3, dim=1)
    )
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(5, 2, 8, 9))
    x = torch.randn(4, 2, 11, 14)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), model(x))


@for_layers("SplineConv2d")
def test_inductor_with_channels_last_and_autocast(layer):
    module = layer.build(SINGLE)
    x = layer.batch(dtype=SINGLE).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        actual = training_results(module, x, torch.compile(module, fullgraph=True))
    assert actual[0].dtype == torch.bfloat16
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(actual, reference_results(module, x), torch.bfloat16)


@pytest.mark.parametrize("per_feature", [False, True])
def test_the_functions_compile(per_feature):
    torch.manual_seed(0)
    grid_range = (-torch.ones(3), torch.arange(1.0, 4.0)) if per_feature else (-1.5, 2.0)

    def every_function(x, weight):
        options = {"grid_range": grid_range, "extrapolation": "linear", "derivative": 1}
        return (
            kasam_ops.spline_linear(x, weight, **options),
            kasam_ops.spline_activation(x, weight[..., 0], **options),
            kasam_ops.spline_conv(x.t(), weight[:, None], padding="same", **options),
            kasam_ops.spline_basis(x, 8, **options)[1],
        )

    compiled = torch.compile(every_function, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = torch.randn(3, 8, 4)
    for rows, stance in ((7, "default"), (9, "fail_on_recompile")):
        x = torch.randn(rows, 3)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x, weight), every_function(x, weight), SINGLE)


@for_layers("SplineLinear")
def test_a_compiled_layer_follows_use_backend(layer, monkeypatch):
    compiled = torch.compile(layer.build(), fullgraph=True, backend="aot_eager")
    used, select = [], kernels.select
    monkeypatch.setattr(kernels, "select", lambda *key: used.append(key[0]) or select(*key))
    for name in ("auto", "torch", "auto"):
        with kasam_ops.use_backend(name):
            compiled(layer.batch())
    assert used == ["auto", "torch", "auto"]


def per_sample_gradients(module):
    def loss(parameters, sample):
        return func.functional_call(module, parameters, sample[None]).square().sum()

    return lambda x: func.vmap(func.grad(loss), (None, 0))(dict(module.named_parameters()), x)


def hessian(module):
    return func.hessian(lambda x: module(x).square().sum())


@for_layers("SplineLinear", "SplineConv2d")
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, per_sample_gradients, hessian])
def test_compile_over_torch_func_runs_fused(layer, transform):
    module, x = layer.build().requires_grad_(False), layer.batch(2)
    operators = set()

    def note(graph, inputs):
        operators.update(node.target for node in graph.graph.nodes)
        return graph

    backend = aot_autograd(fw_compiler=note)
    found = torch.compile(transform(module), fullgraph=True, backend=backend)(x)
    assert torch.ops.kasam.forward.default in operators or transform is func.jacrev
    assert torch.ops.kasam.backward.default in operators or transform is func.jacfwd
    with kasam_ops.use_backend("reference"):
        assert_close(found, transform(module)(x))


@for_layers("SplineLinear")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("wrap", [lambda module: module, func.vmap], ids=["plain", "vmap"])
def test_a_compiled_function_keeps_a_dual_tensors_tangent(layer, wrap, backend):
    module, x = layer.build().requires_grad_(False), layer.batch(3)

    def slope(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(wrap(module)(forward_ad.make_dual(x, x * x))).tangent

    found = torch.compile(slope, fullgraph=True, backend=backend)(x)
    assert_close(found, torch.autograd.functional.jvp(module, x, x * x)[1])


@for_layers("SplineLinear")
def test_a_compiled_derivative_trains(layer):
    module, x = layer.build(), layer.batch(3)

    def loss(x):
        return func.vmap(func.grad(lambda row: module(row).square().sum()))(x).square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(x), [*module.parameters()]) for f in (compiled, loss))
    assert_close(actual, expected)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "kasam":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


@for_every_layer
def test_opcheck(layer):
    with OperatorCalls() as recorded:
        training_results(layer.build(), layer.batch())
    assert len(recorded.calls) == 2
    for operator, (bounds, *arguments) in recorded.calls.items():
        leaves = [
            each.detach().clone().requires_grad_() if isinstance(each, torch.Tensor) else each
            for each in arguments
        ]
        torch.library.opcheck(operator, (bounds, *leaves))


@for_every_layer
def test_make_fx_records_the_kernels(layer):
    module = layer.build()
    graph = make_fx(lambda x: training_results(module, x))(layer.batch(seed=2))
    assert_close(graph(layer.batch()), reference_results(module, layer.batch()))


@for_every_layer
def test_a_tensor_subclass_keeps_its_type(layer):
    class Tagged(torch.Tensor):
        pass

    module, x = layer.build(), layer.batch()
    y = module(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert torch.equal(y, module(x))


def any_batch_size():
    return ({0: torch.export.Dim("batch")},)


def assert_stock_operators(program):
    assert "ops.kasam" not in program.graph_module.code


def in_onnxruntime(model):
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


@for_every_layer
def test_export_and_onnx_run_at_another_batch_size(layer):
    module, x = layer.build(SINGLE).eval(), layer.batch(9, SINGLE)
    expected = reference_results(module, x)
    example = (layer.batch(4, SINGLE, seed=2),)
    program = torch.export.export(module, example, dynamic_shapes=any_batch_size())
    assert_stock_operators(program)
    assert_close(training_results(program.module(), x), expected, SINGLE)

    pytest.importorskip("onnxscript")
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    run = in_onnxruntime(model.SerializeToString())
    assert_close(run(x), expected[0], SINGLE)
    x.flatten(1)[:4, 0] = torch.tensor([torch.nan, 1e20, -torch.inf, 1.0])
    assert torch.equal(run(x).isfinite(), module(x).isfinite())
    assert_close(run(x)[3:], module(x)[3:], SINGLE)


@for_layers("SplineLinear")
def test_strict_export_survives_saving(layer):
    module, file = layer.build(), io.BytesIO()
    program = torch.export.export(
        module, (layer.batch(),), dynamic_shapes=any_batch_size(), strict=True
    )
    assert_stock_operators(program)
    torch.export.save(program, file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(layer.batch(9)), module(layer.batch(9)))


def test_a_convolution_exports_for_any_image_size():
    torch.manual_seed(0)
    module = kasam.SplineConv2d(2, 3, 3, stride=2, padding=1)
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, (torch.randn(2, 2, 6, 7),), dynamic_shapes=(free,))
    x = torch.randn(3, 2, 9, 12)
    assert_close(program.module()(x), module(x), SINGLE)


@for_every_layer
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace(layer):
    module, x = layer.build(), layer.batch(9)
    traced = torch.jit.trace(module, layer.batch(seed=2), check_trace=False)
    assert_close(loss_of(traced(x)), loss_of(module(x)))


@for_every_layer
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_torchscript_onnx_exporter(layer):
    pytest.importorskip("onnx")
    module, x, file = layer.build(SINGLE), layer.batch(9, SINGLE), io.BytesIO()
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (layer.batch(4, SINGLE, seed=2),), file, **options)
    assert_close(in_onnxruntime(file.getvalue())(x), module(x), SINGLE)


@for_every_layer
def test_symbolic_trace(layer):
    module, x = layer.build(), layer.batch()
    traced = torch.fx.symbolic_trace(module)
    assert_close(training_results(module, x, traced), reference_results(module, x))
