PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XGBOOST := $(VENV)/.xgboost
PACKAGING := $(VENV)/.packaging
ENGINE := aiocomm/_fast.pyx $(wildcard $(addprefix aiocomm/_native/*.,pxi h c))
ENGINE_IS_MISSING := $(if $(wildcard aiocomm/_fast.*.so),,always)

.PHONY: demo test lint check-install bench bench-federated clean always

demo: $(INSTALLED)
	$(BIN)/aiocomm run -n 4 examples/kmeans.py

test: $(INSTALLED) $(XGBOOST)
	$(BIN)/pytest -q $(ARGS)

lint: $(INSTALLED) $(XGBOOST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint aiocomm/_fast.pyx aiocomm/_native/*.pxi
	$(BIN)/mypy
	.ci/check-layers $(abspath $(BIN))/lint-imports

check-install: $(INSTALLED)
	.ci/check-install $(abspath $(BIN))/python

# For some rows only, and sooner: make bench ARGS="--quick latency allreduce-1MiB"
bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py $(ARGS)
	$(if $(filter-out --quick,$(ARGS)),,$(MAKE) bench-federated)

bench-federated: $(INSTALLED) $(XGBOOST)
	$(BIN)/python benchmarks/federated.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info aiocomm/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only this wheel has the federated client. It would bring NCCL, which is huge and not needed.
$(XGBOOST): | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps 'xgboost>=3.2,<3.3'
	@touch $@

# The tables that an install depends on. Editing a linter's settings leaves this file alone.
$(PACKAGING): pyproject.toml | $(BIN)/python
	@$(BIN)/python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer); \
		print(p["build-system"], p["project"], p["tool"]["setuptools"])' < $< > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# Dated from the start, so that a file edited during the build causes another.
$(INSTALLED): $(PACKAGING) setup.py $(ENGINE) $(ENGINE_IS_MISSING)
	@echo "Compiling the engine and installing it in $(VENV). This takes a minute or two."
	@touch $@.new
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@mv $@.new $@
