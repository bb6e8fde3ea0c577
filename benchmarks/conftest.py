"""Options and case lists for the pytest-benchmark suites."""

import pytest
import torch

from kasam import environment
from kasam.bench.contenders import CONTENDERS, DEFAULT
from kasam.bench.suites import SUITES
from kasam.cli import options


def pytest_addoption(parser):
    group = parser.getgroup("kasam")
    group.addoption("--suite", action="append", choices=list(SUITES), help="default: cpu and conv")
    group.addoption("--against", action="append", choices=list(CONTENDERS), help="default: all")
    group.addoption("--device", type=options.device, default="cpu")
    group.addoption("--no-compile", action="store_true", help="keep baselines off torch.compile")


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        return
    option = metafunc.config.getoption
    on_gpu = option("device").type == "cuda"
    suites = option("suite") or (["gpu", "gpu-conv"] if on_gpu else ["cpu", "conv"])
    cases = [case for suite in suites for case in SUITES[suite]]
    ids = [case.name.replace("=", "").replace(" ", "-") for case in cases]  # as -k can spell them
    metafunc.parametrize("case", cases, ids=ids)
    metafunc.parametrize("name", list(dict.fromkeys(["kasam", *(option("against") or DEFAULT)])))


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["kasam"] = environment.versions() | environment.hardware(config.option.device)


@pytest.fixture(autouse=True)
def _fastest_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture
def compile_model(request):
    """Compiles a baseline in place, or skips its benchmark under --no-compile."""

    def compile_in_place(model):
        if request.config.getoption("no_compile"):
            pytest.skip("torch.compile is off")
        torch.compiler.reset()
        model.compile(dynamic=False, fullgraph=True)

    return compile_in_place
