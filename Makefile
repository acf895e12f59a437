PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TASKS ?= 10000000
GROWTH ?= 64MiB

.PHONY: demo test lint bench soak gpu-check

# `make demo DATA=points.npy` clusters your own file.
demo: $(VENV)/.has-demo
	$(BIN)/python examples/kmeans.py $(if $(DATA),"$(DATA)")

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/runnext bench

# GROWTH is above the allocators' drift, and below what one small object kept per task would take.
soak: $(VENV)/.has-test
	$(BIN)/runnext stress --tasks $(TASKS) --size 10000 --processes 2 --faults \
		--max-growth $(GROWTH) --max-failures 1

# Installs nothing: PYTHON needs CuPy, runnext's dependencies, SciPy, pytest, pytest-timeout and
# hypothesis. The stress run comes first, since it fails with the reason if there is no GPU.
gpu-check: export PYTHONPATH := sched:devices:stress:$(PYTHONPATH)
gpu-check: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	$(PYTHON) -m runnext_stress stress --device cuda:0 --runs 12
	$(PYTHON) -m pytest -q -m gpu tests/conformance tests/devices/test_cuda.py tests/tensor/test_placement.py
	$(PYTHON) -m runnext_stress bench --device cuda:0

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
