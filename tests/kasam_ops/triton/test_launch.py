"""When the back end can run, and how it starts kernels."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kasam_ops.backends import why_unavailable
from kasam_ops.spec import Call, Spec

triton = pytest.importorskip("triton")

from kasam_ops.backends import triton as backend
from kasam_ops.backends.triton import launch, plan, tiles
from kasam_ops.backends.triton.layout import INTERPRETED
from kasam_ops.backends.triton.workloads import Workload

pytestmark = pytest.mark.skipif(INTERPRETED, reason="these are about compiled kernels")


def test_says_so_when_triton_is_missing():
    program = (
        "import sys, torch; sys.modules['triton'] = None\n"
        "from kasam_ops.backends import why_unavailable\n"
        "print(why_unavailable('triton', torch.device('cuda')))"
    )
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{program}"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Triton is not installed" in run.stdout


def test_cpu_tensors_need_the_interpreter():
    assert "TRITON_INTERPRET=1" in why_unavailable("triton", torch.device("cpu"))


def test_an_old_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "capability 8.0" in why_unavailable("triton", torch.device("cuda"))


class Kernel:
    """Stands in for a kernel that fits in shared memory with at most `most_stages` stages."""

    def __init__(self, most_stages):
        self.most_stages, self.calls = most_stages, []

    def __getitem__(self, grid):
        def search_and_run(*arguments, num_stages, **options):
            if num_stages > self.most_stages:
                raise triton.OutOfResources(num_stages, self.most_stages, "shared memory")
            self.calls.append(("searched", num_stages, arguments))
            return {grid: lambda *arguments: self.calls.append(("direct", num_stages, arguments))}

        return search_and_run


def test_a_launch_drops_stages_until_it_fits_and_then_skips_the_search():
    kernel = Kernel(most_stages=2)
    start = launch.Launch(kernel, (5, 1), 4, 4, "fixed")
    start("first")
    start("second")
    assert kernel.calls == [("searched", 2, ("first", "fixed")), ("direct", 2, ("second", "fixed"))]
    with pytest.raises(triton.OutOfResources):
        launch.Launch(Kernel(most_stages=0), (5, 1), 4, 4)()


def test_a_launch_does_not_leave_fused_arithmetic_to_tritons_default():
    assert launch.Launch(None, (1, 1), 4, 1).options["enable_fp_fusion"] is True


def test_float32_locates_on_as_many_cells_as_in_the_native_kernels():
    header = Path(__file__).parents[3] / "csrc/basis.h"
    most = int(re.search(r"return cells <= (\d+)", header.read_text())[1])
    for cells in (most, most + 1):
        call, tensors = Workload("forward", 8, 2, 1, cells + 3, "float32").operands("meta")
        start = plan.forward(tiles.card_at(-1), call, False, *launch.describe(tensors))
        assert start.arguments[-1].locates_in_float32 == (cells == most)


@pytest.mark.parametrize(("rows", "sorts"), [(2**31 - 1, True), (2**31, False)])
def test_no_channel_is_sorted_that_torch_cannot_sort(monkeypatch, rows, sorts):
    names = []
    monkeypatch.setattr(
        launch.Launch, "__call__", lambda self, *_: names.append(self.kernel.fn.__name__)
    )
    Workload("weight", rows, 1, 1, 1024, "half").prepare(tiles.card_at(-1), "meta")()
    assert ("runs_weight" in names) == sorts
    assert "histogram_weight" in names


def test_a_misaligned_tensor_gets_its_own_plan():
    memory = torch.empty(40)
    aligned, also_aligned, shifted = launch.describe([memory[:16], memory[4:20], memory[1:17]])
    assert aligned == also_aligned != shifted


@pytest.mark.parametrize(("setting", "tf32"), [("highest", False), ("high", True)])
def test_tf32_follows_torch(monkeypatch, setting, tf32):
    layouts = []
    monkeypatch.setattr(
        launch.Launch, "__call__", lambda self, *_: layouts.append(self.arguments[-1])
    )
    x, weight, y = torch.empty(4, 3), torch.empty(3, 8, 16), torch.empty(4, 16)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        backend.forward(
            Call(Spec(), 0, "triton", torch.float32), None, x, None, weight, None, None, y
        )
    finally:
        torch.set_float32_matmul_precision(before)
    assert [layout.tf32 for layout in layouts] == [tf32]
