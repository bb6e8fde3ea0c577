"""Beyond y, the gradients and a copy of the weights, a step allocates at most 3x the bytes of x.

The steps run in a new process, this file as a script, where no earlier work can have left
scratch space for them to reuse.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

import kasam_ops
from kasam.bench.cases import Case
from kasam.bench.contenders import CONTENDERS, Entry, Setting
from kasam.bench.memory import peak_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak comes from /proc")

CPU = torch.device("cpu")
# Every x takes 4 MiB or more, so that the pages of stacks and code are lost in it.
CASES = [
    Case(4096, 256, 256, 8),
    Case(1024, 1024, 16, 32),
    Case(8192, 128, 64, 512),
    Case(65536, 16, 100, 8),
    Case(32768, 32, 1, 8),
    Case(32768, 32, 1, 4096),
    Case(2**20, 1, 3, 64, values="crowded"),
    Case(2**19, 2, 17, 4096),
    Case(64, 16, 32, 32, size=(32, 32)),
    Case(1536, 1, 16, 8, size=(28, 28), kernel=4, stride=2),
]
TOO_GREEDY = Case(32768, 32, 1, 8)


def excess_over_x(name, case):
    """What a step takes beyond its results and a copy of the weights, in units of x's bytes."""
    entry = Entry(CONTENDERS[name], Setting(case, CPU), case.module(CPU), *case.tensors(CPU))
    weights = sum(each.nbytes for each in entry.module.parameters())
    allowed = entry.upstream.nbytes + entry.x.nbytes + 2 * weights
    return (peak_bytes(entry.step, CPU) - allowed) / entry.x.nbytes


def measure_in_this_process():
    torch.set_num_threads(2)
    with kasam_ops.use_backend("cpu"):
        excess_over_x("kasam", Case(256, 16, 16, 8))  # loads the code and starts the threads
        excess = {case.name: excess_over_x("kasam", case) for case in CASES}
    print(json.dumps(excess | {"dense": excess_over_x("dense-eager", TOO_GREEDY)}))


@pytest.fixture(scope="module")
def excess():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", __file__]
    return json.loads(subprocess.check_output(command, env=environment))


def test_a_step_stays_within_the_bound(excess):
    assert {case.name: excess[case.name] for case in CASES if excess[case.name] > 3} == {}


def test_the_dense_baseline_breaks_it(excess):
    assert excess["dense"] > TOO_GREEDY.num_basis


def test_the_peak_counts_memory_that_is_freed_and_that_torch_never_sees():
    def work():
        assert len(b"x" * 2**26) == 2**26

    assert peak_bytes(work, CPU) == pytest.approx(2**26, rel=0.05)
    assert peak_bytes(lambda: None, CPU) < 2**20


if __name__ == "__main__":
    measure_in_this_process()
