# The order of .ci/run's stages. Each is a target of the Makefile, and the longest come first.
STAGES := tools test-newest sanitize test test-exhaustive test-fabric test-lowest fuzz dist \
	test-released test-interrupted lint check-extras check-install docs

# Two stages share the machine, so each has half of the test processes that it would have alone.
export WORKERS := $(shell nproc | awk '{ print $$1 < 4 ? $$1 : 4 }')
# The other wheels are built in the same way. The other stages cover 3.11 and 3.14.
export WHEELS := 3.13

.PHONY: all $(STAGES)
all: $(STAGES)

# The stages that use .venv must find it ready, or two would install into it at once.
sanitize test test-exhaustive test-fabric fuzz test-released test-interrupted: tools
lint check-install docs: tools
# Or make would reach these first, and give them the place that a longer stage needs.
test-lowest dist: tools
check-extras: test-newest
# These two share the instrumented engine.
fuzz: sanitize
fuzz: STAGE_ARGS := --runs 2000

$(STAGES):
	@.ci/stage $@ $(STAGE_ARGS)
