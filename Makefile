PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup test lint demo bench gpu-check rehearse

setup: $(VENV)/.dev

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable .
	touch $@

$(VENV)/.peers: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --group dev --group peers
	touch $@

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/posttrain demo --out runs/demo

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks --out results

# Uses the packages that are already installed, and no network.
gpu-check:
	$(PYTHON) -m benchmarks --gpu-check --out $(or $(OUT),results)

rehearse: setup
	$(BIN)/python -m benchmarks --gpu-check --rehearse --out results/rehearsal
