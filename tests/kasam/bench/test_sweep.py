import collections
import dataclasses
import json
import math

import pytest
import torch

from kasam.bench import limits
from kasam.bench.cases import LAYOUTS, MODELS, VALUES, Case
from kasam.bench.contenders import BASELINES, CONTENDERS, Entry, Setting
from kasam.bench.modes import MODES
from kasam.bench.sweep import report
from kasam.bench.sweep.draw import Trial, draw
from kasam.bench.sweep.measure import Outcome, least_work
from kasam.cli import main
from kasam_ops.backends import cpu
from kasam_ops.spec import EXTRAPOLATIONS
from public_layers import assert_close

CPU = torch.device("cpu")
BUILDS = ("avx2", "avx512")


def test_a_trial_depends_on_its_seed_and_number_alone():
    assert draw(1, 5, BUILDS) == draw(1, 5, BUILDS)
    assert draw(1, 5, BUILDS).case == draw(1, 5, ()).case
    assert len({draw(seed, 0, BUILDS).case for seed in range(5)}) == 5


def test_the_trials_span_every_option_and_size():
    trials = [draw(0, number, BUILDS) for number in range(220)]
    seen = collections.defaultdict(set)
    for trial in trials:
        for name, value in (vars(trial) | vars(trial.case)).items():
            seen[name].add(value)
    assert seen["mode"] == set(MODES) and seen["model"] == set(MODELS)
    assert seen["values"] == set(VALUES) and seen["layout"] == set(LAYOUTS)
    assert seen["order"] == set(range(6)) and seen["extrapolation"] == set(EXTRAPOLATIONS)
    assert seen["threads"] == {1, 2} and seen["instruction_set"] == set(BUILDS)
    assert len(seen["dtype"]) == 4 and {len(each) for each in seen["size"]} == {0, 1, 2, 3}
    assert min(seen["batch"]) == 1 and max(seen["batch"]) > 300_000
    for name, least in (("inputs", 1), ("outputs", 1), ("num_basis", 4)):
        assert min(seen[name]) == least and max(seen[name]) > 3000


@pytest.mark.parametrize("mode", [name for name in MODES if name not in ("compile", "autocast")])
@pytest.mark.parametrize(
    "case",
    [
        Case(5, 3, 2, 7, functional=True, layout="strided", values="outside"),
        Case(5, 3, 3, 7, model="activation", extrapolation="periodic", layout="transposed"),
        Case(5, 3, 3, 7, model="activation", functional=True),
        Case(5, 2, 3, 9, model="kasam", order=2, extrapolation="linear", values="normal"),
        Case(3, 4, 6, 5, size=(5,), groups=2, stride=2, functional=True, layout="transposed"),
        Case(8, 1, 2, 5, size=(4, 5), model="kara", order=1),
    ],
    ids=lambda case: case.name,
)
def test_every_baseline_computes_what_we_do(case, mode):
    if mode == "sparse" and (case.size or case.functional or case.model == "activation"):
        pytest.skip("only linear modules have sparse gradients")
    case = dataclasses.replace(case, dtype=torch.float64)
    setting = Setting(case, CPU, False, mode)
    names = [name for name in ("kasam", *BASELINES) if not CONTENDERS[name].why_not(setting)]
    ours, *others = (
        Entry(CONTENDERS[name], setting, case.module(CPU), *case.tensors(CPU)).step()[0]
        for name in names
    )
    assert others and ours.any()
    for theirs in others:
        assert_close(theirs, ours)


def test_a_sparse_step_moves_only_the_rows_in_use():
    case = Case(2, 3, 4, 100)
    setting, start = Setting(case, CPU, False, "sparse"), case.module(CPU)
    entry = Entry(CONTENDERS["kasam"], setting, start, *case.tensors(CPU))
    entry.step()
    assert entry.module.spec.sparse
    assert 12 <= (entry.module.spline_weight != start.spline_weight).any(-1).sum() <= 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_the_strides_alone(layout):
    x, _ = Case(3, 4, 5, 8, size=(6,), layout=layout).tensors(CPU)
    assert torch.equal(x, Case(3, 4, 5, 8, size=(6,)).tensors(CPU)[0])
    assert x.is_contiguous() == (layout == "contiguous")


def test_the_least_work_counts_taps_and_the_weights_in_use():
    assert least_work(Case(10, 3, 2, 8)) == (10 * 3 * 2 * 5, 4 * (30 + 20 + 3 * 2 * 9))
    assert least_work(Case(1, 3, 2, 99, model="sam")) == (3 * 2 * 4, 4 * (3 + 2 + 3 * 2 * 4))
    convolution = Case(2, 4, 6, 8, size=(5, 5), groups=2, order=1)
    assert least_work(convolution)[0] == convolution.edges * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_peak_is_a_rate(dtype):
    assert 0 < limits.multiply_add_rate(CPU, dtype) < math.inf


def test_the_report_puts_the_worst_first():
    def outcome(number, baseline_seconds):
        trial = Trial(number, Case(1, 1, 1, 4), "training", 1, None)
        seconds = {"kasam": 1.0, "indexing": baseline_seconds}
        return Outcome(trial, seconds, {}, {}, "kasam", "indexing", None, None, 0.5, 0.25)

    outcomes = [outcome(0, 8.0), outcome(1, 0.5), outcome(2, 2.0)]
    assert [line.split()[0] for line in report.table(outcomes).splitlines()[1:]] == ["1", "2", "0"]
    assert report.summary(outcomes) == (
        "Of 3 trials with a baseline, 1 are slower than it and 2 at least 2x faster. "
        "Worst 0.50x, geometric mean 2.00x."
    )


def test_the_command_writes_each_trial(tmp_path, capsys, request):
    threads, build = torch.get_num_threads(), cpu.instruction_set()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    if build:
        request.addfinalizer(lambda: cpu.set_instruction_set(build))
    arguments = "sweep --only 0 1 --scale 0.01 --seconds 0.001 --no-compile --device cpu --json"
    assert main([*arguments.split(), str(tmp_path / "sweep.json")]) == 0
    trials = json.loads((tmp_path / "sweep.json").read_text())["trials"]
    assert [(each["number"], each["mode"]) for each in trials] == [
        (0, "inference"),
        (1, "training"),
    ]
    printed = capsys.readouterr().out
    for each in trials:
        assert each["speedup"] == each["seconds"][each["baseline"]] / each["seconds"]["kasam"]
        assert each["case"] in printed
