PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint bench gpu-check

run: $(VENV)/.installed
	$(BIN)/octavo train --model tiny --recipe fp8-delayed --steps 200

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not exhaustive"

test-all: $(VENV)/.installed-dev
	OCTAVO_TEST_EVERY_CONFIGURATION=1 $(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/octavo bench

# Installs nothing, so that it runs on a borrowed machine with no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -P src/octavo/bench/gpu_check.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install torch==2.13.0 -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -e ".[dev]"
	touch $@
