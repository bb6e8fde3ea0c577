"""Hands the native build to CMake and ninja. pyproject.toml has the rest."""

import os
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_compiler() -> str | None:
    """The command of the C++ compiler. One that exists but fails must fail the build."""
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for command in candidates:
        if shutil.which(command) or shutil.which(shlex.split(command)[0]):
            return command
    warnings.warn(
        f"no C++ compiler found (tried {', '.join(candidates)}): kasam will have no C++ kernels",
        stacklevel=1,
    )
    return None


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        libraries = [Path(self.get_ext_fullpath(each.name)).resolve() for each in self.extensions]
        for library in libraries:
            library.unlink(missing_ok=True)  # an earlier build's _cuda must not ship in this one
        # --fresh forgets the last build's tools and flags, but keeps objects that are still good.
        directory = f"build/cmake-{sys.implementation.cache_tag}"
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={libraries[0].parent}",
            f"-DKASAM_CUDA={os.environ.get('KASAM_CUDA') or 'auto'}",
        ]
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", "csrc", "-B", directory, *options]
        subprocess.run(configure, check=True, env={**os.environ, "CXX": str(COMPILER)})
        subprocess.run(["cmake", "--build", directory], check=True)


COMPILER = find_compiler()
EXTENSIONS = [
    Extension("kasam_ops._cpu", [], py_limited_api=True),
    Extension("kasam_ops._cuda", [], py_limited_api=True, optional=True),
]

setup(
    ext_modules=EXTENSIONS if COMPILER else [],
    cmdclass={"build_ext": CMakeBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
