PYTHON ?= python3
VENV ?= .venv
# How many processes run tests. With 0, pytest runs them itself, which suits a debugger.
WORKERS ?= auto
# The versions of Python that `make dist` builds a wheel for.
WHEELS ?= 3.11 3.12 3.13 3.14

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST_FLAGS := -q -rsfE --numprocesses $(WORKERS) --dist worksteal

# Each of these files records that a step of the set-up is done.
PACKAGING := $(VENV)/.packaging
BUILD_TOOLS := $(VENV)/.build-tools
COMPILED := $(VENV)/.compiled
INSTALLED := $(VENV)/.installed
TOOLS := $(VENV)/.tools
DOCS_TOOLS := $(VENV)/.docs-tools
MPIS := $(VENV)/mpi/openmpi/.installed $(VENV)/mpi/mpich/.installed

NEWEST := build/newest
LOWEST := build/lowest
NEW_LIBFABRIC := build/libfabric
RELEASED := build/released
RELEASED_COMMIT := aaf642d

CYTHON_SOURCES := $(sort $(shell find aiocomm -name '*.pyx' -o -name '*.px[di]'))
EXTENSIONS := $(subst /,.,$(basename $(filter %.pyx,$(CYTHON_SOURCES))))
# The stubs count, since their docstrings are compiled in.
BUILD_SOURCES := setup.py setup_docstrings.py $(CYTHON_SOURCES) \
	$(shell find aiocomm -name '*.[ch]' -o -name '*.pyi')
PACKAGE := pyproject.toml MANIFEST.in $(BUILD_SOURCES) $(shell find aiocomm -name '*.py')
# Not empty if a .pyx file has no binary beside it, as after `git clean`.
BINARY_IS_MISSING := $(foreach source,$(filter %.pyx,$(CYTHON_SOURCES)), \
	$(if $(wildcard $(basename $(source)).*.so),,always))
INSTRUMENTED := .ci/instrumented $(abspath $(BIN))/python

ENGINE_TESTS := $(addprefix tests/,engine core collectives sharing streams transports \
	insight/test_pending.py security/test_tls_link.py pools/test_client.py pools/test_pool.py)
NEWEST_TESTS := $(addprefix tests/,engine core sharing streams transports cli dask_comm datatypes \
	$(addprefix collectives/test_,communicator.py failures.py grow.py rendezvous.py shrink.py) \
	federated insight launch paramserver pools security/test_tls_link.py torch_backend \
	test_linux.py test_windows_text.py)
LOWEST_TESTS := $(addprefix tests/,cli collectives/test_communicator.py core/test_endings.py \
	dask_comm/test_comm.py federated/test_calls.py federated/test_xgboost.py launch/test_spawn.py \
	federated/test_checkpoints.py federated/secure/test_results.py \
	$(addprefix engine/test_,codec.py interruptions.py messages.py torch_tensors.py) \
	paramserver/test_checkpoints.py paramserver/test_client.py pools/test_scripts.py \
	pools/test_values.py security/test_tls_link.py \
	sharing/test_shared_arrays.py torch_backend/test_calls.py test_linux.py test_windows_text.py)
INTERRUPTED_TESTS := $(addprefix tests/,engine/test_cancellation.py engine/test_messages.py \
	collectives/test_communicator.py core/test_endings.py security/test_tls_link.py \
	sharing/test_calls.py sharing/test_remote_memory.py streams/test_endings.py \
	streams/test_uploads.py pools/test_client.py pools/test_pool.py)
FABRIC_TESTS := $(addprefix tests/,engine core collectives sharing streams)
SHORT_FABRIC_TESTS := $(addprefix tests/,engine/test_cancellation.py engine/test_messages.py \
	collectives/test_failures.py core/test_endings.py sharing/test_remote_memory.py)
# It is plain Python, in which a sanitizer would take many minutes to find nothing.
NO_SIMULATION := --ignore tests/collectives/test_simulated.py
# For the stages that repeat tests with another build. Follow it with "=" and a loop.
BRIEFLY := -m "not exhaustive" --one-loop
EXTRAS := --extra dask --extra torch --extra xgboost
# Only the xgboost wheel has the federated client. Its dependencies would bring NCCL, which is huge.
# 3.2 is the last that can train with that client: 3.3 fails even at its own server.
XGBOOST := --no-deps 'xgboost>=3.2,<3.3'
# Optimising takes most of a build's time, and is done only for the engine in $(VENV).
UNOPTIMISED := ENGINE_CFLAGS=-O0
SUITES := bench-core bench-sweep bench-model_check bench-steady_server bench-long_link \
	bench-datatypes bench-streams bench-pools bench-federated bench-paramserver \
	bench-paramserver_memory bench-torch_backend bench-dask_transfer bench-growth bench-healing \
	bench-tracing bench-fabric

# $(call build_requirements,PYTHON) prints them, one on each line.
build_requirements = $1 -c 'import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' <pyproject.toml
# $(call over_fabrics,PYTEST,TESTS)
over_fabrics = $1 $(PYTEST_FLAGS) $(BRIEFLY)=uvloop --fabric "tcp;ofi_rxm" $2 && \
	$1 $(PYTEST_FLAGS) $(BRIEFLY)=asyncio --fabric shm $2
# $(call uv,ENVIRONMENT,COMMAND)
uv = $1/bin/uv pip $2 --quiet --python $1/bin/python
# uv does not read pip's settings, and this one may lead to a torch that is built without CUDA.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(shell echo $$PIP_FIND_LINKS | tr ' ' ,)
endif
export UV_HTTP_TIMEOUT ?= 300

# Tests start hundreds of processes, and each would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo tools test test-exhaustive test-newest test-lowest test-fabric test-interrupted \
	test-released lint docs dist check-extras check-install sanitize fuzz soak simulate bench \
	$(SUITES) clean always
.NOTPARALLEL:

demo: $(INSTALLED)
	$(BIN)/aiocomm run -n 4 examples/kmeans.py

tools: $(TOOLS) $(MPIS) $(DOCS_TOOLS)

test: $(TOOLS) $(MPIS)
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not exhaustive" $(ARGS)

test-exhaustive: $(TOOLS) $(MPIS) $(VENV)/cpython-tests/.tried
	$(BIN)/pytest $(PYTEST_FLAGS) -m exhaustive $(ARGS)

test-newest: $(NEWEST)/.installed
	.ci/test-in $(NEWEST) $(PYTEST_FLAGS) $(BRIEFLY)=asyncio $(or $(ARGS),$(NEWEST_TESTS))

test-lowest: $(LOWEST)/.installed
	.ci/test-in $(LOWEST) $(PYTEST_FLAGS) $(or $(ARGS),$(LOWEST_TESTS))

test-fabric: $(TOOLS) $(NEW_LIBFABRIC)/lib/libfabric.so.1
	$(call over_fabrics,$(BIN)/pytest,$(or $(ARGS),$(FABRIC_TESTS)))
	export LD_LIBRARY_PATH=$(abspath $(NEW_LIBFABRIC))/lib && \
		$(BIN)/pytest $(PYTEST_FLAGS) $(BRIEFLY)=uvloop tests/fabric && \
		$(call over_fabrics,$(BIN)/pytest,$(or $(ARGS),$(SHORT_FABRIC_TESTS)))

test-interrupted: $(TOOLS)
	$(BIN)/pytest $(PYTEST_FLAGS) --interrupt -k "not uvloop" $(or $(ARGS),$(INTERRUPTED_TESTS))

test-released: $(TOOLS) $(RELEASED)/.built
	RELEASED_TREE=$(abspath $(RELEASED)) $(BIN)/pytest $(PYTEST_FLAGS) tests/released $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo cython-lint && PATH="$(abspath $(BIN)):$$PATH" cython-lint $(CYTHON_SOURCES)
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --ignore-missing-stub \
		--allowlist .ci/stubtest-allowlist $(EXTENSIONS)
	.ci/check-layers $(abspath $(BIN))/lint-imports
	$(BIN)/python .ci/check_engine.py

docs: $(DOCS_TOOLS)
	$(BIN)/mkdocs build --strict --site-dir build/site

dist:
	.ci/dist $(WHEELS)

# PyPI's torch is built for CUDA 13.
check-extras: | $(NEWEST)/bin/uv
	for extras in cuda cuda12 cuda13 "cuda13 torch dask xgboost"; do \
		$(call uv,$(NEWEST),compile) pyproject.toml $$(printf ' --extra %s' $$extras) \
			| grep ^cupy || exit; \
	done

check-install: $(TOOLS)
	$(UNOPTIMISED) .ci/check-install sdist $(abspath $(BIN))/python

sanitize: $(TOOLS)
	$(BIN)/pytest -q tests/abuse/lock_free/check.py
	$(INSTRUMENTED) -m pytest $(PYTEST_FLAGS) $(NO_SIMULATION) $(BRIEFLY)=uvloop \
		$(or $(ARGS),$(ENGINE_TESTS) tests/fabric/test_buffers.py)
	$(call over_fabrics,$(INSTRUMENTED) -m pytest,$(or $(ARGS),$(SHORT_FABRIC_TESTS)))

fuzz: $(TOOLS)
	$(BIN)/python -m tests.abuse.fuzz $(ARGS)
	$(INSTRUMENTED) -m tests.abuse.fuzz $(ARGS)

soak: $(TOOLS)
	$(BIN)/python -m tests.abuse.soak $(ARGS)

simulate: $(TOOLS)
	$(BIN)/python -m tests.collectives.virtual

bench: $(SUITES)
bench-core: $(VENV)/ucxx/.tried
bench-federated: $(VENV)/flower/.tried

# For some rows only, and sooner: make bench-core ARGS="--quick latency allreduce-1MiB"
# or: make bench-sweep ARGS="--quick tcp2 reduce gather 1KB"
$(SUITES): bench-%: $(TOOLS) $(MPIS)
	$(BIN)/python benchmarks/$*.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info
	find aiocomm -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(TOOLS): requirements-dev.txt requirements-test.txt | $(INSTALLED)
	$(INSTALL) --requirement $<
	$(INSTALL) $(XGBOOST)
	@touch $@

$(DOCS_TOOLS): requirements-docs.txt | $(BIN)/python
	$(INSTALL) --requirement $<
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

# Flower pins many packages, so it has its own environment. The benchmark uses some of its insides.
$(VENV)/flower/.tried: | $(BIN)/python
	$(BIN)/python -m venv --without-pip $(@D)
	-$(BIN)/python -m pip --python $(@D) install --quiet 'flwr==1.42.*'
	@touch $@

# Some builds of Python leave their own tests out. Without them, the one test that runs them skips.
$(VENV)/cpython-tests/.tried: | $(BIN)/python
	-.ci/fetch-cpython-tests $(BIN)/python $(@D)
	@mkdir -p $(@D) && touch $@

# The tables that an install depends on. Editing a linter's settings leaves this file alone.
$(PACKAGING): pyproject.toml | $(BIN)/python
	@$(BIN)/python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer); \
		print(p["build-system"], p["project"], p["tool"]["setuptools"])' < $< > $@.$$$$ && \
		if cmp -s $@.$$$$ $@; then rm $@.$$$$; else mv $@.$$$$ $@; fi

# Python compiles the few modules that it imports much sooner than pip compiles them all.
$(BUILD_TOOLS): $(PACKAGING)
	$(call build_requirements,$(BIN)/python) >$@.new
	$(INSTALL) --no-compile --requirement $@.new
	@mv $@.new $@

# Dated from the start, so that a file edited during the build causes another.
$(COMPILED): $(BUILD_TOOLS) $(BUILD_SOURCES) $(BINARY_IS_MISSING)
	@echo "Compiling what has changed. The whole engine takes about a minute."
	@touch $@.new
	$(BIN)/python setup.py --quiet build_ext --inplace
	@mv $@.new $@

# An editable install builds in a temporary folder. Given the folder that the step above filled,
# it finds nothing left to compile.
$(INSTALLED): $(PACKAGING) | $(COMPILED)
	@$(BIN)/python -c 'import sys, sysconfig; print("[build_ext]\nbuild_lib =", \
		f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}")' >$@.new
	DIST_EXTRA_CONFIG=$(abspath $@.new) $(INSTALL) --no-compile --no-build-isolation --editable .
	@mv $@.new $@

$(NEW_LIBFABRIC)/lib/libfabric.so.1:
	.ci/conda-environment $(NEW_LIBFABRIC) 'libfabric>=2'

# conda's compiler, with the oldest C library that conda builds for.
$(NEWEST)/bin/uv:
	.ci/conda-environment $(NEWEST) python=3.14 pip gcc \
		sysroot_linux-$(patsubst x86_64,64,$(shell uname -m))=2.17

$(NEWEST)/.tools: pyproject.toml requirements-test.txt | $(NEWEST)/bin/uv
	$(call uv,$(NEWEST),install) --upgrade $(addprefix --requirements ,$^) $(EXTRAS)
	$(call uv,$(NEWEST),install) $(XGBOOST)
	@touch $@

$(NEWEST)/.installed: $(PACKAGE) | $(NEWEST)/.tools
	@touch $@.new
	PATH="$(abspath $(NEWEST))/bin:$$PATH" $(UNOPTIMISED) \
		.ci/check-install git $(abspath $(NEWEST))/bin/python
	@mv $@.new $@

# This build of Python is made with so old a C library that it lacks more of Linux than 3.14's.
# Before 3.11.2, asking for the stack of a Cython coroutine can crash Python, and gRPC asks.
$(LOWEST)/bin/uv:
	.ci/conda-environment $(LOWEST) python=3.11.2

# Resolved apart from what the tests need, so that no tool can raise a version unnoticed.
$(LOWEST)/.tools: pyproject.toml requirements-test.txt | $(LOWEST)/bin/uv
	$(call uv,$(LOWEST),compile) --resolution lowest-direct $< $(EXTRAS) >$(LOWEST)/run.txt
	$(call build_requirements,$(LOWEST)/bin/python) >$(LOWEST)/build.in
	$(call uv,$(LOWEST),compile) --resolution lowest-direct $(LOWEST)/build.in >$(LOWEST)/build.txt
	$(call uv,$(LOWEST),install) --constraints $(LOWEST)/run.txt \
		$(addprefix --requirements ,$^) $(EXTRAS)
	$(call uv,$(LOWEST),install) $(XGBOOST)
	@touch $@

# Built in a copy, since the checkout's build folder holds C from another Cython.
$(LOWEST)/.installed: $(PACKAGE) | $(LOWEST)/.tools
	@touch $@.new
	.ci/copy-tree $(LOWEST)/source
	$(UNOPTIMISED) $(call uv,$(LOWEST),install) --no-deps --reinstall \
		--build-constraints $(LOWEST)/build.txt $(LOWEST)/source
	@mv $@.new $@

$(RELEASED)/.built: | $(TOOLS)
	@git cat-file -e $(RELEASED_COMMIT) || \
		{ echo "This needs the history of the project: git fetch --unshallow" >&2; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)
	git archive $(RELEASED_COMMIT) | tar --extract -C $(@D)
	cd $(@D) && $(UNOPTIMISED) $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	@touch $@
