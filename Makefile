PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALLED := $(VENV)/.installed
TOOLS := $(VENV)/.tools
MPIS := $(VENV)/mpi/openmpi/.installed $(VENV)/mpi/mpich/.installed
PACKAGING := $(VENV)/.packaging
ENGINE := aiocomm/_fast.pyx $(wildcard $(addprefix aiocomm/_native/*.,pxi h c))
ENGINE_IS_MISSING := $(if $(wildcard aiocomm/_fast.*.so),,always)
INSTRUMENTED := .ci/instrumented $(abspath $(BIN))/python
ENGINE_TESTS := $(addprefix tests/,native core collectives sharing transports security/test_tls_link.py)
SUITES := bench-core bench-federated bench-paramserver bench-torch_backend bench-dask_transfer \
	bench-growth

.PHONY: demo test lint check-install sanitize fuzz soak bench $(SUITES) clean always
.NOTPARALLEL:

demo: $(INSTALLED)
	$(BIN)/aiocomm run -n 4 examples/kmeans.py

test: $(TOOLS) $(MPIS)
	$(BIN)/pytest -q -rsfE $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint aiocomm/_fast.pyx aiocomm/_native/*.pxi
	$(BIN)/mypy
	.ci/check-layers $(abspath $(BIN))/lint-imports

check-install: $(TOOLS)
	.ci/check-install $(abspath $(BIN))/python

sanitize: $(TOOLS)
	$(BIN)/pytest -q tests/abuse/lock_free/check.py
	$(INSTRUMENTED) -m pytest -q $(or $(ARGS),$(ENGINE_TESTS))

fuzz: $(TOOLS)
	$(BIN)/python -m tests.abuse.fuzz $(ARGS)
	$(INSTRUMENTED) -m tests.abuse.fuzz $(ARGS)

soak: $(TOOLS)
	$(BIN)/python -m tests.abuse.soak $(ARGS)

bench: $(SUITES)
bench-core: $(VENV)/ucxx/.tried

# For some rows only, and sooner: make bench-core ARGS="--quick latency allreduce-1MiB"
$(SUITES): bench-%: $(TOOLS) $(MPIS)
	$(BIN)/python benchmarks/$*.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info aiocomm/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only the xgboost wheel has the federated client. Its dependencies would bring NCCL, which is huge.
$(TOOLS): requirements-dev.txt $(INSTALLED)
	$(INSTALL) --requirement $<
	$(INSTALL) --no-deps 'xgboost>=3.2,<3.3'
	@touch $@

# Each MPI has an environment of its own, because their files collide.
$(VENV)/mpi/%/.installed: | $(BIN)/python
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --only-binary=:all: $* mpi4py
	@touch $@

# UCXX has wheels for some machines only, and the benchmark does without it elsewhere.
$(VENV)/ucxx/.tried: | $(BIN)/python
	$(BIN)/python -m venv --without-pip $(@D)
	-$(BIN)/python -m pip --python $(@D) install --quiet --only-binary=:all: ucxx-cu12
	@touch $@

# The tables that an install depends on. Editing a linter's settings leaves this file alone.
$(PACKAGING): pyproject.toml | $(BIN)/python
	@$(BIN)/python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer); \
		print(p["build-system"], p["project"], p["tool"]["setuptools"])' < $< > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# Dated from the start, so that a file edited during the build causes another.
$(INSTALLED): $(PACKAGING) setup.py $(ENGINE) $(ENGINE_IS_MISSING)
	@echo "Compiling the engine and installing it in $(VENV). This takes a few minutes."
	@touch $@.new
	$(INSTALL) --editable .
	@mv $@.new $@
