"""Processes, threads and repeatability."""

import pathlib
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kasam_ops.backends import cpu
from kasam_ops.spec import Call, Spec
from launching import torchrun
from public_layers import LAYERS, assert_close, for_every_layer, training_results

WORKER = pathlib.Path(__file__).with_name("distributed_worker.py")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two gloo processes found."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(WORKER, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


# One test, so that parallel test runners launch torchrun once.
def test_two_processes_train_as_one_does(ranks):
    worker = runpy.run_path(str(WORKER))
    for name, layer in LAYERS.items():
        expected = worker["train"](layer.build(), layer.batch(8))
        for found in ranks:
            assert_close(found[name]["ddp"], expected)
            assert_close(found[name]["fsdp"], expected)
            assert_close(found[name]["fsdp in bfloat16"], expected, torch.bfloat16)
            assert_close(found[name]["fsdp penalty"], worker["penalty"](layer.build()))
            assert found[name]["fsdp from meta"].isfinite().all()
        assert all_equal(*(found[name]["same seed"] for found in ranks))
    for found in ranks:
        assert "sparse=True does not work under DistributedDataParallel" in found["sparse ddp"]
        assert torch.equal(found["ramp"], worker["WITHOUT_BASE"]["ramp"]().spline_weight)
        assert 0.1 < found["random slopes"].abs().max() < 1


def all_equal(first, second):
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


@for_every_layer
def test_python_threads_share_a_layer(layer):
    module = layer.build()
    batches = [layer.batch(20 + seed, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: training_results(module, x), batches))
    for actual, x in zip(found, batches, strict=True):
        assert_close(actual, training_results(module, x))


def test_native_calls_release_the_gil():
    x, weight, y = torch.rand(2000, 64), torch.rand(64, 8, 64), torch.ones(2000, 64)
    operands = (Call(Spec(), 0, "cpu", x.dtype), None, x, None, weight, None)
    gradients = (torch.empty_like(x), torch.empty_like(weight), None, None)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that a thread runs only when another lets go
    try:
        for kernel, rest in ((cpu.forward, (None, y)), (cpu.backward, (y, *gradients))):
            go, ran = threading.Event(), []
            other = threading.Thread(target=lambda go=go, ran=ran: ran.append(go.wait()))
            other.start()
            go.set()
            for _ in range(1000):
                if not ran:
                    kernel(*operands, *rest)
            assert ran
            other.join()
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers_after_the_parent_used_its_threads(two_threads):
    work = [(layer.build(), layer.batch(2000)) for layer in LAYERS.values()]

    @torch.no_grad()
    def run(index):
        module, x = work[index]
        return module(x)

    indices = range(len(work))
    expected = [run(index) for index in indices]
    loader = torch.utils.data.DataLoader(
        indices, None, collate_fn=run, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), expected)


@for_every_layer
def test_the_same_seed_gives_the_same_bits(layer, two_threads):
    def run():
        torch.manual_seed(3)
        initial = list(layer.construct().parameters())
        x = layer.batch(2000, torch.float32)
        return initial + training_results(layer.build(torch.float32), x)

    first = run()
    assert all(all_equal(run(), first) for _ in range(3))
