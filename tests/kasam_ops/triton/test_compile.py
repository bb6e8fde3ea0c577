"""Compiles the kernels for real cards without one, through the plans that a card would run."""

import dataclasses
import re
import subprocess
import types

import pytest
import torch

from kasam_ops.spec import Call, Spec

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from kasam_ops.backends.triton import launch, plan, tiles, workloads
from kasam_ops.backends.triton.layout import INTERPRETED
from kasam_ops.backends.triton.workloads import Workload

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# The sm_80 section also serves sm_86, sm_89 and sm_120, which have less than an A100.
SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024}
MULTIPROCESSORS = {"sm_80": 108, "sm_90": 132}
TABLE = tiles.read_table()


@pytest.fixture
def compile_for(monkeypatch):
    """Runs a plan as if on a card, and gives what it launches, compiled."""

    def run(family, make_plan, limits=None):
        target = GPUTarget("cuda", int(family[3:]), 32)
        driver = types.SimpleNamespace(
            get_current_device=lambda: family,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        compiled = []

        def only_compile(self, *tensors):
            options = {"grid": self.grid, **self.options}
            compiled.append((self, self.kernel.warmup(*tensors, *self.arguments, **options)))

        monkeypatch.setattr(launch.Launch, "__call__", only_compile)
        card = tiles.make_card(TABLE[family], MULTIPROCESSORS[family])
        make_plan(dataclasses.replace(card, limits=card.limits | (limits or {})))()
        return compiled

    return run


def spilled_bytes(kernel, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", report)[1])


@pytest.mark.parametrize(
    ("family", "entry"), [(family, entry) for family in TABLE for entry in TABLE[family]["tiles"]]
)
def test_every_shipped_tile(compile_for, tmp_path, family, entry):
    workload = workloads.for_entry(entry)
    compiled = compile_for(family, lambda card: workload.prepare(card, "meta"))
    (kernel,) = [kernel for start, kernel in compiled if start.entry == entry]
    for _, each in compiled:
        assert spilled_bytes(each, tmp_path) == 0, each.name
        assert each.metadata.shared <= SHARED_MEMORY[family], each.name
    ptx = kernel.asm["ptx"]
    assert not re.search(r"\b(atom|red)\.", ptx)
    if entry.startswith(("dot", "runs")):
        assert "mma." in ptx
    if family == "sm_90" and entry.startswith("dot") and not entry.endswith("small"):
        assert "wgmma." in ptx
    assert (".tf32" in ptx) == entry.endswith("tf32")


CONVOLUTION = {"stride": (2, 1), "dilation": (1, 2), "pad_before": (1, 0), "pad_after": (1, 1)}
# Between them these reach every branch of every kernel, which the interpreter runs untyped.
VARIANTS = {
    "periodic float64": (Spec(2, "periodic", (5, 9), groups=3), 1, torch.float64, (40,)),
    "convolution": (Spec(5, "linear", groups=2, **CONVOLUTION), 2, torch.float16, (3, 9, 10)),
    "huge": (Spec(0, "fade"), 0, torch.bfloat16, (2**31 + 5,)),
    # Triton turns every argument that is 1 into a constant, which the interpreter does not.
    "one sample": (Spec(), 0, torch.float32, (1,)),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("path", ["dot", "gather", "few"])
def test_every_option_compiles(compile_for, variant, path):
    spec, derivative, dtype, (samples, *size) = VARIANTS[variant]
    call = Call(spec, derivative, "triton", dtype)
    kernel, outputs = (3, 2)[: len(size)], spec.groups * (3 if path == "few" else 10)

    def empty(*shape, dtype=dtype if dtype == torch.float64 else torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, weight = empty(samples, spec.groups, *size), empty(1, *kernel, 14, outputs)
    base, bias = empty(outputs, 1, *kernel), empty(outputs)
    y = empty(samples, outputs, *spec.output_size(size, kernel), dtype=dtype)
    operands = (None if size else empty(2, spec.groups), x, x, weight, base)

    def make_plan(card):
        def run():
            for planner, tensors in (
                (plan.forward, (*operands, bias, y)),
                (plan.backward, (*operands, y, x, weight, base, bias)),
            ):
                planner(card, call, False, *launch.describe(tensors))(*tensors)

        return run

    limits = dict.fromkeys(TABLE["sm_90"]["limits"], 0 if path == "gather" else 100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "ROWS_NOT_WORTH_SORTING", 0)
        patch.setattr(plan, "LONGEST_SORT", samples * 100)
        compiled = compile_for("sm_90", make_plan, limits)
    wanted = {"dot": "dot_weight", "gather": "runs_weight", "few": "histogram_weight"}[path]
    assert wanted in [each.name for _, each in compiled]
    assert all(each.metadata.shared <= SHARED_MEMORY["sm_90"] for _, each in compiled)


def test_a_large_autocast_product_reads_rounded_weights(compile_for):
    workload = Workload("forward", 8192, 1024, 1024, 8, "half")
    call, tensors = workload.operands("meta")
    tensors = [each.float() if each is not None and each.dim() == 3 else each for each in tensors]

    def make_plan(card):
        return lambda: plan.forward(card, call, False, *launch.describe(tensors))(*tensors)

    ((_, kernel),) = compile_for("sm_90", make_plan)
    assert kernel.src.signature["weight"] == "*bf16"
