PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
PYTEST := $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal
TOTAL ?= 100000000
GROWTH ?= 64MiB
SEEDS ?= 1 2 3
EFFORT ?= 10
SOURCE ?= sdist
COMPILER ?= yes
REPORT ?= gpu-report.json
COMMIT ?= $(shell git describe --always --dirty 2>/dev/null)
BEHAVIOUR := $(patsubst %,tests/core/test_%.py,async channels deadlock errors futures groups submitting timers waiting) \
	$(patsubst %,tests/tensor/test_%.py,dispatch input order products) \
	tests/memory/test_declared.py tests/memory/test_ndarrays.py \
	tests/conformance/test_device_ops.py tests/conformance/test_functions.py
DEPENDENT := tests/test_examples.py tests/dask_scheduler tests/stress/test_command.py \
	$(patsubst %,tests/core/test_%.py,blas event_loops) tests/tracing/test_watching.py \
	tests/backends/test_jit_operations.py tests/tensor/test_libraries.py tests/test_joblib.py

ENGINE := build_engine.py $(wildcard sched/runnext/core/native/*.[ch] devices/runnext_devices/cpu/*.[ch])

.PHONY: demo compile test test-all test-oldest sanitize shuffled fuzz lint bench soak gpu-check dask-check \
	wheel-check docs bench-page

# `make demo DATA=points.npy` clusters your own file.
demo: $(VENV)/.has-demo
	$(BIN)/python examples/kmeans.py $(if $(DATA),"$(DATA)")

# Builds what is stale of the native engine, in place, with warnings as errors.
compile: $(VENV)/.has-test
	$(BIN)/python build_engine.py

# It uses every core. JOBS=0 runs it in one process.
test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

# With the long sweeps, the builds and the cluster tests.
test-all: $(VENV)/.has-test
	$(PYTEST) $(PYTEST_ARGS)

# The parts that lean on dependencies, with the lowest version of each that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -nE '/^.project.scripts/q; /^(dependencies|jit|dask|joblib|bench|plot) =/p' pyproject.toml \
		| grep -oE '[a-z]+>=[0-9.]+' | sed 's/>=/==/' > .venv-oldest/bounds.txt
	PIP_CONSTRAINT=.venv-oldest/bounds.txt $(MAKE) test VENV=.venv-oldest PYTEST_ARGS="$(DEPENDENT)"

# The engine's C under gcc's thread, address and undefined-behaviour sanitizers.
sanitize: $(VENV)/.has-test
	$(PYTEST) tests/sanitizers/check_*.py

shuffled: $(VENV)/.has-test
	RUNNEXT_SHUFFLE=$(firstword $(SEEDS)) $(PYTEST) $(BEHAVIOUR)

# The behaviour tests shuffled and in race mode, and then the tests of race mode at greater length.
fuzz: shuffled
	for seed in $(SEEDS); do \
		RUNNEXT_RACE=$$seed $(PYTEST) -m "not gpu" -k "not mock" $(BEHAVIOUR) || exit; \
	done
	RUNNEXT_TEST_EFFORT=$(EFFORT) $(PYTEST) $(patsubst %,tests/race/test_%.py,programs random_graphs threaded)

# The installed Dask's own tests, on our scheduler. QUICK=1 runs a part of them.
dask-check: $(VENV)/.has-test
	$(BIN)/python tests/dask_scheduler/upstream.py $(if $(QUICK),--quick)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/type_checks/users_code.py
	$(BIN)/lint-imports
	$(BIN)/python lint_core_api.py

# Builds a wheel from the sdist, installs it for PYTHON in a temporary folder, and tries it there.
# SOURCE=git installs the latest commit from a git URL, and COMPILER=no hides the C compiler.
wheel-check:
	$(PYTHON) check_install.py --source $(SOURCE) --compiler $(COMPILER)

# The manual and the API reference, as a site in build/site. Any warning is an error.
docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/runnext bench

# Rewrites the tables and charts of the page. Nothing else should be running on the machine.
bench-page: $(VENV)/.has-bench $(VENV)/.has-jit $(VENV)/.has-plot
	$(BIN)/runnext bench --markdown docs/benchmarks.md $(BENCH_ARGS)

# GROWTH is above the allocators' drift. A leak of about 100 bytes a task exceeds it.
soak: $(VENV)/.has-test
	$(BIN)/runnext stress --tasks-and-nodes $(TOTAL) --size 10000 --processes 2 --faults \
		--max-growth $(GROWTH) --max-failures 1

# Installs nothing: PYTHON needs CuPy, runnext's dependencies, pytest, pytest-timeout and hypothesis.
gpu-check: export PYTHONPATH := $(CURDIR)/sched:$(CURDIR)/devices:$(CURDIR)/stress:$(PYTHONPATH)
gpu-check: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	$(PYTHON) -m runnext_stress.gpu_check --report "$(REPORT)" --commit "$(COMMIT)" -- $(PYTEST_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed. An install builds the engine, if it can.
$(VENV)/.has-%: pyproject.toml $(ENGINE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
