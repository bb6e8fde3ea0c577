import dataclasses
import json
import math
import statistics
import sys

import pytest
import torch
from scipy import stats

from kasam.cli import main
from kasam.cli.reproduce import kasam as command
from kasam.experiments.continual import figures, run
from kasam.experiments.continual.tasks import Settings


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "QUICK", Settings(points=200, task1_epochs=2, task2_epochs=1))
    fixed = ["reproduce", "kasam", "--quick", "--experiment", "B", "--output", str(tmp_path)]
    return lambda *options: main([*fixed, "--workers", "1", *options])


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "write_figures", lambda *args: None)


def test_two_workers_give_the_tables_the_json_and_the_figures(reproduce, tmp_path, capsys):
    assert reproduce("--workers", "2") == 0
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "Table 2" in printed.out
    summary = json.loads((tmp_path / "results.json").read_text())["experiments"]["B"]
    sam, ann = (summary["rows"][label]["task2"]["trials"] for label in ("SAM", "ANN"))
    assert f"{statistics.mean(sam):.3f} ({statistics.stdev(sam):.3f})  0.144 (0.003)" in printed.out

    a, b = (statistics.variance(each) / 3 for each in (sam, ann))
    t = abs(statistics.mean(sam) - statistics.mean(ann)) / math.sqrt(a + b)
    p = 2 * stats.t.sf(t, 2 * (a + b) ** 2 / (a**2 + b**2))
    assert summary["welch_p"][0]["task2"] == pytest.approx(p)
    for name in ("losses-B", "forgetting-B", "stratification"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("no_figures")
def test_an_interrupted_run_resumes_with_the_missing_trials(reproduce, monkeypatch):
    trained, run_trials = [], run.run_trials

    def interrupted_once(model, trials, advance):
        trained.append((model, [trial.number for trial in trials]))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return run_trials(model, trials, advance)

    monkeypatch.setattr(run, "run_trials", interrupted_once)
    assert reproduce("--trials", "1") == 130
    assert reproduce("--trials", "2") == 0
    assert trained[3:] == [("ANN", [1]), ("SAM", [1]), ("KASAM", [0, 1]), ("KASAM+PR", [0, 1])]
    assert reproduce("--trials", "1") == 0
    assert len(trained) == 7


@pytest.mark.parametrize(
    ("change", "device", "message"),
    [
        ({"seed": 1}, "cpu", "seed 0, not 1"),
        ({"task1_epochs": 20}, "cpu", "task1_epochs 200, not 20"),
        ({}, "meta", "device cpu, not meta"),
    ],
)
def test_trials_of_other_options_are_not_mixed_in(tmp_path, change, device, message):
    run.run_experiments(tmp_path, Settings(), [], 1, torch.device("cpu"), 1)
    other = dataclasses.replace(Settings(), **change)
    with pytest.raises(ValueError, match=message):
        run.run_experiments(tmp_path, other, [], 1, torch.device(device), 1)


@pytest.mark.parametrize(
    ("option", "value"), [("--trials", 0), ("--workers", 0), ("--seed", -1), ("--seed", 2**64)]
)
def test_a_bad_number_is_named_before_any_work(reproduce, option, value, tmp_path, capsys):
    assert reproduce(option, str(value)) == 2
    assert option in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named_before_any_work(reproduce, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, figures.__name__)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert reproduce() == 2
    assert "'reproduce' extra" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
