"""Runs torch's own `distributed_test` suite, from its wheel, and prints each outcome as JSON.

    python -m tests.torch_backend.torch_suite BACKEND [TEST...]

torch would spawn new interpreters for each test, and each would take seconds to import it. Here
they are forks of this one.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import unittest


class LikeGloo(str):
    """A backend's name, which takes Gloo's branch wherever a test compares it."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other) or other == "gloo"


def load_suite(backend):
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch._dynamo  # noqa: F401  (or each fork that makes an optimizer would import it)
    from torch.testing._internal.common_distributed import DistTestCases

    import aiocomm.torch

    aiocomm.torch.compiled.load()
    for feature in "ddp", "subgroup", "plugin":
        DistTestCases.backend_feature[feature].add("aiocomm")
    from torch.testing._internal.distributed import distributed_test

    # The tests were chosen as the module was imported, so they are all those that Gloo runs.
    distributed_test.BACKEND = LikeGloo(backend)

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        world_size = 3

        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def run_with_output(case: unittest.TestCase, result: unittest.TestResult) -> str:
    """Return what the case and its ranks have written to stderr."""
    with tempfile.TemporaryFile() as output, open(os.dup(2)) as stderr:
        os.dup2(output.fileno(), 2)
        try:
            unittest.TestSuite([case]).run(result)
        finally:
            os.dup2(stderr.fileno(), 2)
        output.seek(0)
        return output.read().decode(errors="replace")


def outcome_of(case):
    output = run_with_output(case, result := unittest.TestResult())
    if problems := result.errors + result.failures:
        # Of an error before or after the test's body, torch reports only the exit code.
        return f"failed: {problems[0][1][-1500:]}\nThe ranks' stderr:\n{output[-6000:]}"
    return "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    report, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as os.environ["TEMP_DIR"]:
        suite = load_suite(sys.argv[1])
        names = sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(suite)
        json.dump({name: outcome_of(suite(name)) for name in names}, report, indent=0)
    report.close()
