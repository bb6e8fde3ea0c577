import dataclasses
import json
import runpy
import sys

import pytest
import torch

from kasam.bench.contenders import CONTENDERS
from kasam.cli import main
from kasam_ops.backends import cpu, portable

TINY = ["bench", "--quick", "--device", "cpu", "--seconds", "0.002"]


def exit_code(argv):
    try:
        return main(argv)
    except SystemExit as stop:
        return stop.code


def test_python_dash_m_exits_with_the_commands_code(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kasam", *TINY, "--order", "6"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("kasam", run_name="__main__")


def test_info_gives_each_back_end_or_why_it_is_missing(capsys, monkeypatch):
    monkeypatch.setattr(cpu, "unavailable", lambda device: "no compiler was found")
    assert main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"torch {torch.__version__}" in lines
    assert f"instruction set {cpu.instruction_set() or 'none'}" in lines
    assert "cpu missing: no compiler was found" in lines
    assert any(line.startswith("torch available on cpu") for line in lines)


def test_check_passes_on_every_instruction_set_and_restores_the_usual_one(capsys):
    usual = cpu.instruction_set()
    assert main(["check", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "FAILED" not in output and "2-d convolution" in output
    assert all(f"cpu {name}" in output for name in cpu.instruction_sets())
    assert cpu.instruction_set() == usual


def crash(gradient):
    raise RuntimeError("illegal address")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda gradient: gradient.mul_(1.001), "relative error 1.0e-03"),
        (lambda gradient: gradient.view(-1)[-1:].fill_(torch.nan), "relative error nan"),
        (crash, "RuntimeError: illegal address"),
    ],
)
def test_check_fails_on_a_wrong_weight_gradient(capsys, monkeypatch, fault, message):
    correct = portable.backward

    def faulty(*arguments):
        correct(*arguments)
        if (grad_weight := arguments[-3]) is not None:
            fault(grad_weight)

    monkeypatch.setattr(portable, "backward", faulty)
    assert main(["check", "--device", "cpu", "--backend", "torch"]) == 1
    assert f"FAILED torch on cpu, wide in float32: {message}" in capsys.readouterr().out


def test_check_refuses_a_back_end_that_cannot_run(capsys, monkeypatch):
    monkeypatch.setattr(cpu, "unavailable", lambda device: "no compiler was found")
    assert main(["check", "--backend", "cpu"]) == 2
    assert "no compiler was found" in capsys.readouterr().err


def test_bench_json_is_alone_on_standard_output(capsys):
    assert main([*TINY, "--shape", "9,3,2,8", "--dtype", "float64", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["versions"]["torch"] == torch.__version__
    assert document["hardware"]["threads"] == torch.get_num_threads()
    (result,) = document["results"]
    assert result["name"] == "B=9 I=3 O=2 K=8 float64"
    assert result["contenders"].keys() == {"kasam", "dense-eager", "embedding-bag", "nn"}
    assert result["contenders"]["dense-eager"]["difference"] < 1e-12


def test_bench_times_a_convolution_and_saves_json_beside_the_table(capsys, tmp_path):
    path = tmp_path / "new" / "results.json"
    convolution = ["--shape", "2,1,3,8", "--size", "6x5", "--stride", "2", "--padding", "0"]
    assert main([*TINY, *convolution, "--json", str(path)]) == 0
    assert "nn.Conv2d" in capsys.readouterr().out
    (result,) = json.loads(path.read_text())["results"]
    assert result["name"] == "N=2 C=1 size=6x5 O=3 kernel=3 stride=2 padding=0 K=8 float32"
    assert result["skipped"] == {"embedding-bag": "has no convolution"}


def test_bench_reports_a_baseline_that_fails_and_goes_on(capsys, monkeypatch):
    broken = dataclasses.replace(CONTENDERS["dense-eager"], build=lambda *_: crash(None))
    monkeypatch.setitem(CONTENDERS, "dense-eager", broken)
    assert main([*TINY, "--shape", "9,3,2,8", "--against", "dense-eager"]) == 0
    assert "dense-eager: failed: RuntimeError: illegal address" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 1,2,3", "expected four numbers"),
        ("--shape 1,0,3,8", "at least 1, got '0'"),
        ("--shape 1,2,3,3", "num_basis must be from 4"),
        ("--order 6", "spline_order must be from 0 to 5, got 6"),
        ("--stride 2", "give --size"),
        ("--size 2x2 --kernel 9", "size must be at least 7, got 2"),
        ("--size 4x4 --model sam", "has 0 axes"),
        ("--device gpu", "got 'gpu'"),
        ("--device cuda:99", "cuda:99"),
        ("--seconds nan", "positive number"),
        ("--instruction-set mmx", "got 'mmx'"),
        ("--json .", "Is a directory"),
    ],
)
def test_bench_refuses_bad_arguments_before_it_times_anything(capsys, arguments, message):
    assert exit_code([*TINY, *arguments.split()]) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out
