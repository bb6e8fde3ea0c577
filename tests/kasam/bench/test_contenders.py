import dataclasses

import pytest
import torch

from kasam.accuracy import relative_error
from kasam.bench.cases import Case
from kasam.bench.contenders import CONTENDERS, DEFAULT, Entry, Setting
from kasam.bench.suites import SUITES
from kasam_ops.spec import EXTRAPOLATIONS

CPU = torch.device("cpu")
SAME_FUNCTION = [name for name in DEFAULT if name not in ("nn", "reference", "dense-compiled")]


def before_and_after_a_step(name, setting):
    """Each contender lays its weights out in its own way, so a descent step checks their grads."""
    case = setting.case
    entry = Entry(CONTENDERS[name], setting, case.module(CPU), *case.tensors(CPU))
    y, grad_x, *gradients = entry.step()
    with torch.no_grad():
        for parameter, gradient in zip(entry.module.parameters(), gradients, strict=True):
            parameter -= gradient
        return y, grad_x, entry.forward()


def assert_matches_the_reference(name, setting, tolerance):
    actual = before_and_after_a_step(name, setting)
    for ours, expected in zip(actual, before_and_after_a_step("reference", setting), strict=True):
        assert ours.dtype == expected.dtype
        assert relative_error(ours, expected) < tolerance


@pytest.mark.parametrize("name", SAME_FUNCTION)
@pytest.mark.parametrize(
    "case",
    [
        Case(33, 9, 5, 8),
        Case(33, 3, 1, 32, values="crowded"),
        Case(33, 3, 2, 8, values="normal"),
        Case(33, 3, 2, 8, order=2, extrapolation="linear"),
        Case(33, 2, 1, 16, model="sam", extrapolation="constant"),
        Case(2, 2, 3, 8, size=(6, 5), kernel=4, stride=2),
    ],
    ids=lambda case: case.name,
)
def test_each_contender_computes_our_layer(name, case):
    setting = Setting(case, CPU, compile=False)
    if reason := CONTENDERS[name].why_not(setting):
        pytest.skip(reason)
    assert_matches_the_reference(name, setting, 2e-5)


@pytest.mark.parametrize("extrapolation", EXTRAPOLATIONS)
@pytest.mark.parametrize("order", range(6))
def test_embedding_bag_has_every_order_and_extrapolation(order, extrapolation):
    case = Case(40, 3, 2, 9, order=order, extrapolation=extrapolation, values="normal")
    setting = Setting(dataclasses.replace(case, dtype=torch.float64), CPU, compile=False)
    assert_matches_the_reference("embedding-bag", setting, 1e-10)


@pytest.mark.parametrize("name", ["dense-eager", "embedding-bag"])
def test_our_baselines_locate_half_precision_values_in_float32(name):
    setting = Setting(Case(33, 3, 2, 300, dtype=torch.bfloat16), CPU, compile=False)
    assert_matches_the_reference(name, setting, 3e-2)


def test_the_compiled_dense_baseline_computes_our_layer():
    assert_matches_the_reference("dense-compiled", Setting(Case(8, 2, 3, 8), CPU), 2e-5)


def test_a_baseline_that_cannot_fit_in_memory_stays_out():
    setting = Setting(Case(10**7, 4096, 1, 4096), CPU)
    assert "would need about" in CONTENDERS["dense-eager"].why_not(setting)


def test_a_case_knows_its_output_and_edges():
    case = Case(2, 3, 5, 8, size=(7, 6), kernel=4, stride=2)
    x, upstream = case.tensors(CPU)
    assert case.stock_layer(CPU)(x).shape == upstream.shape == (2, 5, 3, 3)
    assert case.edges == 2 * 5 * 3 * 3 * 3 * 4 * 4
    assert case.module(CPU).spline_weight.shape == (3, 4, 4, 8, 5)


@pytest.mark.parametrize("suite", SUITES)
def test_the_cases_of_a_suite_have_distinct_names(suite):
    assert len({case.name for case in SUITES[suite]}) == len(SUITES[suite])
