# Every target installs what it needs into a virtual environment of the project's own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install

.PHONY: demo test test-quick lint docs check-install
.PHONY: bench bench-ordinary bench-shortcuts bench-cluster bench-scale bench-accuracy bench-cli bench-portfolio
.PHONY: bench-autogluon

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@

demo: $(VENV)/has-core
	$(BIN)/python examples/demo.py

# One process more than two cores, since many tests wait for a timeout or for a worker to start.
test: $(VENV)/has-dev
	$(BIN)/pytest --quiet --numprocesses 3 --dist worksteal

test-quick: $(VENV)/has-dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow"

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

check-install:
	bash .ci/check-install $(PYTHON)

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.threaded
	$(BIN)/python -m benchmarks.cores
	$(BIN)/python -m benchmarks.reuse
	$(BIN)/python -m benchmarks.shipping

bench-ordinary: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.ordinary

bench-shortcuts: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.shortcuts

bench-cluster: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.cluster

bench-scale: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.scale

bench-accuracy: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.metrics
	$(BIN)/python -m benchmarks.intervals
	$(BIN)/python -m benchmarks.early_stopping
	$(BIN)/python -m benchmarks.verdict
	$(BIN)/python -m benchmarks.own_parts

# AutoGluon pins its own versions of pandas and others, so it lives apart.
$(VENV)/autogluon/installed: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/autogluon
	$(VENV)/autogluon/bin/pip install --quiet "autogluon.tabular[lightgbm,catboost,xgboost]>=1.6.3" torch
	touch $@

bench-cli: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.automl

bench-autogluon: $(VENV)/has-bench $(VENV)/autogluon/installed
	$(BIN)/python -m benchmarks.automl --contenders autogluon --autogluon $(VENV)/autogluon/bin/python

bench-portfolio: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.portfolio $(VENV)/portfolio
	$(BIN)/python -m benchmarks.many_workers $(VENV)/portfolio
