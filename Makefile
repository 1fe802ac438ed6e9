PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ENGINES := $(VENV)/engines
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint bench gpu-check engine-check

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

# CASES picks the cases whose names hold one of its words, as in `make engine-check CASES=mixtral`.
engine-check: $(ENGINES)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.engines.check $(ENGINES) $(CASES)

# Each engine gets a folder of its own, with the versions that it pins of the libraries that read a checkpoint.
$(ENGINES)/.installed: Makefile | $(VENV)/.installed-dev
	$(BIN)/pip install --no-deps --no-compile --upgrade --target $(ENGINES)/vllm \
		vllm==0.36.0 compressed-tensors==0.20.1 cachetools msgspec
	$(BIN)/pip install --no-deps --no-compile --upgrade --target $(ENGINES)/sglang \
		sglang==1.0.1 compressed-tensors==0.18.0 transformers==5.19.0 msgspec
	touch $@

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PIP_FLAGS) torch==2.13.0 -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install $(PIP_FLAGS) -e ".[dev]"
	touch $@
