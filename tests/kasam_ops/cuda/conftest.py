"""Runs the "cuda" back end on CPU tensors, with the pretend card in host/."""

import collections
import ctypes
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from kasam_ops import backends
from kasam_ops.backends import cuda
from kasam_ops.checks import DTYPES

HOST = Path(__file__).parent / "host"
CSRC = Path(__file__).parents[3] / "csrc"
GUARD_BYTES = 256

Launch = collections.namedtuple("Launch", "device stream kernel")


class Card:
    """The extension as built for the host. Results and scratch start as NaN."""

    stream = 0x5EED

    def __init__(self, library):
        spec = importlib.util.spec_from_file_location("_cuda", library)
        self.extension = importlib.util.module_from_spec(spec)
        self.extension.initialize(DTYPES, self._allocate)
        self.controls = ctypes.CDLL(str(library))
        self.controls.launch_log.restype = ctypes.c_char_p

    def configure(self, processors=1, shared_kib=227, reverse=False):
        """Plans scale with the multiprocessors, so few of them make small problems look large."""
        self.controls.configure_card(processors, shared_kib * 1024, reverse)
        self.peak_scratch = 0

    def launches(self):
        pattern = r"(\S+) (\d+) void kasam::cuda::(\w+<\w+>)"
        found = re.findall(pattern, self.controls.launch_log().decode())
        return [Launch(int(device), int(stream), kernel) for device, stream, kernel in found]

    def kernels(self):
        return {launch.kernel for launch in self.launches()}

    def forward(self, *arguments):
        self._run(self.extension.forward, arguments, arguments[7:8])

    def backward(self, *arguments):
        self._run(self.extension.backward, arguments, arguments[7:11])

    def _run(self, kernel, arguments, results):
        for result in results:
            if result is not None:
                result.fill_(torch.nan)
        self.scratch = []
        kernel(*arguments)
        for block in self.scratch:
            assert (block[:GUARD_BYTES] == 0xFF).all() and (block[-GUARD_BYTES:] == 0xFF).all()
        self.peak_scratch = max(self.peak_scratch, sum(len(block) for block in self.scratch))

    def _allocate(self, like, size):
        self.scratch.append(cuda._allocate(like, size + 2 * GUARD_BYTES).fill_(0xFF))
        return self.scratch[-1][GUARD_BYTES:]


@pytest.fixture(scope="session")
def host_card(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the pretend card's fibers need Linux")
    library = tmp_path_factory.mktemp("host") / "_cuda.so"
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-x", "c++"]
    includes = [f"-I{each}" for each in (HOST, CSRC, sysconfig.get_path("include"))]
    sources = [CSRC / "cuda/kernels.cu", CSRC / "cuda/module.cpp", HOST / "device.cpp"]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, *flags, *includes, *sources, "-o", library], check=True)
    return Card(library)


@pytest.fixture
def card(host_card, monkeypatch):
    monkeypatch.setattr(cuda, "_extension", host_card)
    monkeypatch.setattr(cuda, "unavailable", lambda device: None)
    monkeypatch.setattr(cuda, "current_stream_handle", lambda device: host_card.stream)
    host_card.configure()
    backends.select.cache_clear()
    yield host_card
    backends.select.cache_clear()
