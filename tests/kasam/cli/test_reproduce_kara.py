import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from idx_files import write_stripes
from kasam.cli import main, make_parser
from kasam.cli.reproduce import kara as command
from kasam.experiments.autoencoder import figures
from kasam.experiments.autoencoder.cells import Cell
from kasam.experiments.autoencoder.training import Trainer
from launching import child_environment, torchrun

SMALL = "--encoder-widths 4 --decoder-widths 16 --batch-size 43 --epochs 3 --learning-rate 0.03"
SMALL += " --output-gain 2"  # the default suits a far lower learning rate
DEFAULT = Cell().name

# Dies as the second checkpoint is half written.
KILLED = """
import os, signal, sys, torch
from kasam.cli import main

def save(state, file, save=torch.save):
    save(state, file)
    if len(state["history"]) == 2:
        file.truncate(100)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("digits", "clothes"):
        (tmp_path / name).mkdir()
        write_stripes(tmp_path / name, side=10)
    return lambda options="": (
        f"reproduce kara --mnist digits {SMALL} --baseline none --output out {options}".split()
    )


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "write_figures", lambda *args: None)


@pytest.fixture
def epochs_run(monkeypatch):
    numbers, epoch = [], Trainer.epoch

    def counted(self, advance):
        numbers.append(len(self.history) + 1)
        epoch(self, advance)

    monkeypatch.setattr(Trainer, "epoch", counted)
    return numbers


def report(folder="out"):
    with open(f"{folder}/results.json") as file:
        return json.load(file)


def saved_model(folder):
    return torch.load(f"{folder}/cells/{DEFAULT}.model.pt", weights_only=True)


def test_it_learns_and_gives_the_tables_the_figures_and_the_times(arguments, tmp_path, capsys):
    assert main(arguments("--fashion-mnist clothes --baseline eager")) == 0
    printed, progress = capsys.readouterr()
    assert "21/21" in progress
    records = {record["cell"]["dataset"]: record for record in report()["cells"]}
    for dataset, accuracy in (("mnist", 90.01), ("fashion-mnist", 79.92)):
        mse = records[dataset]["mse"]
        assert mse < 0.037  # half of the mean image's error
        row = f" {dataset} sila la 16 0.01 {mse:.4f} 0.0095 100.00 {accuracy}"
        assert row in " ".join(printed.split())
    assert all(f"Table {name}" in printed for name in ("1a", "1b", "1c", "2"))
    assert f"dense eager {report()['epoch_seconds']['dense']:.2f} s" in printed
    for name in ("reconstruction", "interpolation"):
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("no_figures")
def test_a_command_that_times_nothing_keeps_the_earlier_times(arguments):
    assert main(arguments("--epochs 1 --baseline eager")) == 0
    times = report()["epoch_seconds"]
    assert main(arguments("--epochs 1")) == 0
    assert report()["epoch_seconds"] == times


@pytest.mark.usefixtures("no_figures")
def test_cells_add_up_and_none_is_trained_twice(arguments, epochs_run, capsys):
    assert main(arguments("--encoder conv --decoder linear --latent 5")) == 0
    assert "Table" not in capsys.readouterr().out
    assert main(arguments("--table 1c")) == main(arguments("--table 1b")) == 0
    assert "Not in the paper" in capsys.readouterr().out
    assert len(report()["cells"]) == len(epochs_run) / 3 == 6


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("", 1),
        ("--table 1", 8),
        ("--table 1 2", 30),
        ("--table 2 --fashion-mnist folder", 12),
        ("--table 2 --encoder sila", 6),
        ("--latent 8 16 --sparsity 0 1 0.0", 4),
    ],
)
def test_the_options_choose_the_cells(options, count):
    args = make_parser().parse_args(["reproduce", "kara", *options.split()])
    assert len(command._cells(args)) == count


@pytest.mark.usefixtures("no_figures")
def test_a_killed_run_resumes_to_the_same_bits(arguments, epochs_run, tmp_path):
    killed = [sys.executable, "-c", KILLED, str(torch.get_num_threads()), *arguments()]
    ended = subprocess.run(killed, env=child_environment(), timeout=600)
    assert ended.returncode == -signal.SIGKILL
    assert main(arguments()) == 0
    assert epochs_run == [2, 3]
    assert main(arguments("--output whole")) == 0
    torch.testing.assert_close(saved_model("out"), saved_model("whole"), rtol=0, atol=0)
    assert sorted(os.listdir("out/cells")) == sorted(os.listdir("whole/cells"))


@pytest.mark.usefixtures("no_figures")
def test_two_processes_resume_a_run_and_score_as_one_does(arguments, monkeypatch):
    epoch = Trainer.epoch

    def only_the_first(self, advance):
        if self.history:
            raise KeyboardInterrupt
        epoch(self, advance)

    assert main(arguments("--output alone")) == 0
    monkeypatch.setattr(Trainer, "epoch", only_the_first)
    assert main(arguments()) == 130
    printed = torchrun("-m", "kasam", *arguments())
    assert printed.count("Table 2") == 1
    (two,), (one,) = report()["cells"], report("alone")["cells"]
    assert two["accuracy"] == 100
    assert two["mse"] == pytest.approx(one["mse"], rel=0.2)
    # Each process normalises its own half of a batch, so the two runs are close but not equal.
    first, *rest = (
        [epoch["objective"] for epoch in each]
        for each in zip(two["epochs"], one["epochs"], strict=True)
    )
    assert first[0] == first[1]
    assert all(ours != alone and ours == pytest.approx(alone, rel=0.2) for ours, alone in rest)


@pytest.mark.usefixtures("no_figures")
def test_validation_uses_neither_the_test_set_nor_its_own_images_to_train(arguments, tmp_path):
    def change_the_last_pixel(prefix):
        path = tmp_path / "digits" / f"{prefix}-images-idx3-ubyte"
        path.write_bytes(path.read_bytes()[:-1] + b"\x80")

    assert main(arguments("--validation")) == 0
    change_the_last_pixel("t10k")
    assert main(arguments("--validation --output second")) == 0
    change_the_last_pixel("train")
    assert main(arguments("--validation --output third")) == 0
    first, second, third = (report(each)["cells"][0]["mse"] for each in ("out", "second", "third"))
    assert first == second != third
    torch.testing.assert_close(saved_model("out"), saved_model("third"), rtol=0, atol=0)


@pytest.mark.usefixtures("no_figures")
def test_the_default_folder_tells_settings_apart(arguments, tmp_path):
    options = "--quick --validation --mnist digits --decoder-widths 4 4 --seed 0 --baseline none"
    assert main(["reproduce", "kara", *options.split()]) == 0
    assert report("results/kara-quick-validation-decoder_widths4_4")["settings"]["epochs"] == 2


@pytest.mark.usefixtures("no_figures")
def test_a_folder_refuses_what_does_not_belong_in_it(arguments, tmp_path, capsys):
    assert main(arguments()) == 0
    before = report()
    damaged = tmp_path / "out" / "cells" / f"{Cell(latent=8).name}.checkpoint.pt"
    damaged.write_bytes(damaged.with_name(f"{DEFAULT}.model.pt").read_bytes()[:5000])
    foreign = damaged.with_name(f"{Cell(latent=7).name}.checkpoint.pt")
    torch.save({"history": [], "model": {}}, foreign)
    for options, message in {
        "--epochs 4": "epochs 3, not 4",
        "--validation": "validation False, not True",
        "--mnist clothes": "other mnist images than those in clothes",
        "--fashion-mnist digits": "given for fashion-mnist, but has mnist's images",
        "--latent 8": f"{damaged.name} is damaged",
        "--latent 7": f"{foreign.name} is damaged",
    }.items():
        assert main(arguments(options)) == 2
        assert message in capsys.readouterr().err
    assert report() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seed -1", "--seed"),
        ("--batch-size 1", "--batch-size"),
        ("--table 1a --latent 8", "no cell of table 1a"),
        ("--fashion-mnist clothes", "t10k-labels-idx1-ubyte is truncated"),
    ],
)
def test_bad_input_is_named_before_any_training(arguments, options, message, epochs_run, capsys):
    os.truncate("clothes/t10k-labels-idx1-ubyte", 20)
    assert main(arguments(options)) == 2
    assert message in capsys.readouterr().err
    assert not epochs_run
