"""The sdist and the wheel, built from a copy of the sources and used from outside it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch

from kasam_ops.backends import cpu

ROOT = Path(__file__).parents[1]
PACKAGES = {"kasam": ROOT / "python" / "kasam", "kasam_ops": ROOT / "kasam_ops"}


def files_under(folder):
    return {
        path.relative_to(folder.parent).as_posix()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }


def build(source, *options, **environment):
    pytest.importorskip("build.__main__")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", *options],
        cwd=source,
        env=os.environ | {"PATH": path, "PYTHONPATH": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_python(script, folder, *path):
    """Runs where kasam can come from `folder` and `path` alone, and returns what it printed."""
    isolate = (
        "import os, sys, torch\n"
        "sys.path = [each for each in sys.path if not os.path.isdir(f'{each}/kasam_ops')]\n"
        "sys.path[:0] = ['', *sys.argv[1:]]\n"
    )
    # -S leaves out the import hook of an editable install.
    result = subprocess.run(
        [sys.executable, "-S", "-P", "-c", isolate + script, *path],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(torch.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that a machine with no compiler builds from it."""
    source = tmp_path_factory.mktemp("source")
    for name in ("csrc", "kasam_ops", "python"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, source)
    result = build(source, CXX=str(source / "absent-c++"))
    assert result.returncode == 0, result.stdout
    return source / "dist"


@pytest.fixture
def wheel(dist, tmp_path):
    """The folder where that wheel is installed."""
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_torch_is_needed_to_run_but_not_to_build():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert not any("torch" in each for each in settings["build-system"]["requires"])
    assert settings["project"]["dependencies"] == ["torch>=2.11", "numpy", "tqdm"]


def test_the_sdist_has_every_native_source(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert files_under(ROOT / "csrc") | {"LICENSE", "setup.py"} <= names


def test_the_wheel_has_the_two_packages_whole_and_nothing_else(wheel):
    (metadata,) = wheel.glob("*.dist-info")
    assert (metadata / "licenses" / "LICENSE").is_file()
    assert {each.name for each in wheel.iterdir()} == {*PACKAGES, metadata.name}
    for name, folder in PACKAGES.items():
        assert files_under(wheel / name) == files_under(folder)


def test_without_a_compiler_the_first_use_warns_and_works(wheel, tmp_path):
    script = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import kasam, kasam_ops
    print(len(caught), sorted({"triton", "matplotlib"} & set(sys.modules)))
    for _ in range(2):
        y = kasam_ops.spline_linear(torch.zeros(1, 3), torch.ones(3, 8, 1))
print(round(y.item(), 4))
print(*(each.message for each in caught), sep="\\n")
try:
    with kasam_ops.use_backend("cpu"):
        kasam.SAM(1)(torch.ones(1))
except RuntimeError as error:
    print(error)
"""
    on_import, value, warning, error = run_python(script, tmp_path, wheel)
    assert (on_import, value) == ("0 []", "3.0")
    assert "slower 'torch' back end" in warning and "install a C++17 compiler" in warning
    assert "'cpu' back end cannot run" in error and "install a C++17 compiler" in error


def test_a_checkout_that_hides_the_installed_package_still_gets_its_kernels(wheel, tmp_path):
    library = Path(cpu._extension.__file__)
    assert library.name == "_cpu.abi3.so"
    installed = tmp_path / "installed"
    shutil.copytree(wheel, installed)
    shutil.copy(library, installed / "kasam_ops")
    script = "from kasam_ops.backends import cpu; print(cpu.__file__); print(cpu.instruction_set())"
    module, instruction_set = run_python(script, wheel, installed)
    assert Path(module).is_relative_to(wheel)
    assert instruction_set == cpu.instruction_set()


def test_a_compiler_error_fails_the_build(dist, tmp_path):
    pytest.importorskip("cmake")
    source = shutil.copytree(
        dist.parent, tmp_path / "source", ignore=shutil.ignore_patterns("dist")
    )
    (source / "csrc" / "problem.h").write_text('#include "not_there.h"\n')
    result = build(source, "--wheel", KASAM_CUDA="OFF")
    assert result.returncode != 0
    assert "not_there.h" in result.stdout
    assert not list(source.glob("dist/*.whl"))


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
@pytest.mark.parametrize(("vector_bytes", "real"), [(16, "double"), (64, "float")])
def test_clang_accepts_the_kernels(vector_bytes, real):
    """GCC usually builds them, and allows more on vectors than Clang does."""
    build = ["-DKASAM_ISA=baseline", f"-DKASAM_VECTOR_BYTES={vector_bytes}", f"-DKASAM_REAL={real}"]
    source = ROOT / "csrc" / "cpu" / "kernels.cpp"
    subprocess.run(["clang++", "-std=c++17", "-fsyntax-only", *build, source], check=True)
