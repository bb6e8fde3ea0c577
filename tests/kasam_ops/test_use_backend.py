"""The choice of back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kasam_ops import reference, spline_linear, use_backend
from kasam_ops.backends import cpu, dense, portable


@pytest.fixture
def calls(monkeypatch):
    """The kernels that have run, as "back end.function"."""
    record = []

    def spy(name, module, function):
        original = getattr(module, function)

        def recorded(*arguments):
            record.append(f"{name}.{function}")
            return original(*arguments)

        monkeypatch.setattr(module, function, recorded)

    for function in ("forward", "backward"):
        spy("cpu", cpu, function)
        spy("torch", portable, function)
    spy("reference", dense, "evaluate")
    return record


def run(function=spline_linear):
    return function(torch.randn(4, 3), torch.randn(3, 8, 2, requires_grad=True)).sum()


@pytest.mark.filterwarnings("error")
def test_auto_takes_the_cpu_kernels_without_a_warning(calls):
    run().backward()
    assert calls == ["cpu.forward", "cpu.backward"]


def test_choices_nest_and_end_with_their_block_even_on_an_error(calls):
    with use_backend("torch"):
        with pytest.raises(KeyError), use_backend("auto"):
            run()
            raise KeyError
        run()
    run()
    assert calls == ["cpu.forward", "torch.forward", "cpu.forward"]


def test_backward_runs_on_the_back_end_of_its_forward(calls):
    with use_backend("torch"):
        loss = run()
    with use_backend("cpu"):
        loss.backward()
    assert calls == ["torch.forward", "torch.backward"]


def test_the_reference_module_ignores_the_choice(calls):
    with use_backend("cpu"):
        run(reference.spline_linear).backward()
        run()
    assert calls == ["reference.evaluate", "cpu.forward"]


def test_another_thread_keeps_its_own_choice(calls):
    with use_backend("torch"), ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    assert calls == ["cpu.forward"]


def test_a_forced_back_end_that_cannot_run_raises():
    with (
        use_backend("cuda"),
        pytest.raises(RuntimeError, match="'cuda' back end cannot run on cpu"),
    ):
        run()


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match=r"'torch', 'reference'\), got 'gpu'"), use_backend("gpu"):
        pass


def test_the_fastest_instruction_set_is_the_default_and_unknown_ones_are_refused():
    with pytest.raises(ValueError, match=r"instruction set must be one of .* got 'mmx'"):
        cpu.set_instruction_set("mmx")
    assert cpu.instruction_set() == cpu.instruction_sets()[-1]
