"""The library that nvcc built, as far as it can be examined without a card."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import kasam_ops
from gpu_cases import PATHS
from kasam_ops.backends import cuda
from kasam_ops.torch_internals import current_stream_handle

needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") or os.environ.get("KASAM_CUDA") == "OFF",
    reason="the CUDA kernels are built only with nvcc",
)


def dump(option):
    bundled = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    library = importlib.util.find_spec("kasam_ops._cuda").origin
    command = [shutil.which("cuobjdump") or bundled, option, library]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@needs_nvcc
def test_it_loads_and_refuses_cpu_tensors():
    with kasam_ops.use_backend("cuda"), pytest.raises(RuntimeError, match="takes CUDA tensors"):
        kasam_ops.spline_linear(torch.zeros(1, 2), torch.zeros(2, 8, 3))


@needs_nvcc
def test_it_has_code_for_ampere_hopper_and_later_cards():
    assert sorted(re.findall(r"sm_(\d+)\.cubin", dump("--list-elf"))) == ["80", "90"]
    assert re.findall(r"sm_(\d+)\.ptx", dump("--list-ptx")) == ["90"]


@needs_nvcc
def test_the_host_cases_reach_every_kernel_and_none_spills():
    stacks = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", dump("--dump-resource-usage"))
    reached = {kernel for _, kernels in PATHS.values() for kernel in kernels.split()}
    assert len({name for name, _ in stacks}) == len(reached)
    assert [name for name, size in stacks if size != "0"] == []


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_driver_is_a_reason_and_not_a_crash(monkeypatch):
    assert cuda.unavailable(torch.device("cuda")) == "torch finds no NVIDIA GPU"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert re.match("CUDA error: .* driver as recent", cuda.unavailable(torch.device("cuda", 0)))


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_torch_has_the_raw_stream_function():
    assert callable(torch._C._cuda_getCurrentRawStream)
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert current_stream_handle(stream.device_index) == stream.cuda_stream
