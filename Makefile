PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
ENGINE := aiocomm/_fast.pyx $(wildcard aiocomm/_native/*)

.PHONY: demo test lint check-install bench clean

demo: $(INSTALLED)
	$(BIN)/aiocomm run -n 4 examples/kmeans.py

test: $(INSTALLED)
	$(BIN)/pytest -q $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint aiocomm/_fast.pyx aiocomm/_native/*.pxi
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(INSTALLED)
	.ci/check-install $(BIN)/python

bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info aiocomm/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py $(ENGINE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
