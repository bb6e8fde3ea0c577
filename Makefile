# Every target sets up the environment that it needs, and rebuilds when the sources change.
#   PYTHON       the interpreter that creates the environment
#   VENV         where the environment is; an existing one is used as it is
#   PYTEST_ARGS  passed to pytest by `make test`
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

.PHONY: demo build dev test lint sanitize gpu-check clean

demo: build
	$(BIN)/python examples/demo.py
	$(BIN)/kasam bench --quick
	$(BIN)/kasam reproduce kasam --quick --experiment A

build: $(VENV)/.kasam-built

dev: $(VENV)/.kasam-dev

test: dev
	$(BIN)/pytest $(PYTEST_ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp %.cu %.cuh,$(SOURCES))

# Linux and GCC. Python is not built with the sanitizers, so their runtime is preloaded, and it
# never frees its own memory, so leaks are not reported.
# The build is unoptimised, because optimising the instrumented kernels takes many minutes.
sanitize: dev
	CXX=g++ CXXFLAGS="-g1 $(SANITIZERS)" CMAKE_BUILD_TYPE=None KASAM_CUDA=OFF \
		$(INSTALL) --no-deps --upgrade --target build/sanitize .
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/pytest -o pythonpath="build/sanitize tests" --capture=sys -k cpu \
		--ignore tests/kasam_ops/cuda tests/kasam_ops

# Needs no network, so it uses the torch, Triton and pytest that PYTHON already has.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(GPU_CHECK_ARGS)

clean:
	rm -rf build dist kasam_ops/*.so $(VENV)/.kasam-built $(VENV)/.kasam-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.kasam-built: $(SOURCES) | $(BIN)/python
	$(INSTALL) -e ".[reproduce]"
	touch $@

$(VENV)/.kasam-dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.kasam-built
