"""CPython's own tests of `ProcessPoolExecutor`, run on `Executor` in its place."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

INTERNALS = "It looks at the standard executor's private processes, queues or thread."
OWN_ERROR = "It expects a broken pool. Here the one call fails, with the unpickler's own error."
NO_OPTION = "`Executor` has no `max_tasks_per_child`."
NO_METHOD = "`Executor` has no `terminate_workers` or `kill_workers`."

DO_NOT_APPLY = {
    "test_processes_terminate": INTERNALS,
    "test_context_manager_shutdown": INTERNALS,
    "test_del_shutdown": INTERNALS,
    "test_shutdown_no_wait": INTERNALS,
    "test_shutdown_deadlock_pickle": INTERNALS,
    "test_saturation": INTERNALS,
    "test_idle_process_reuse_.*": INTERNALS,
    "test_python_finalization_error|test_gh105829_.*|test_shutdown_gh_132969_.*": INTERNALS,
    "test_killed_child|test_crash_big_data|test_broken_process_pool_traceback": (
        "It expects one death to break the whole pool."
    ),
    "test_(exit|error)_at_task_unpickle": OWN_ERROR,
    "test_(exit|error)_during_result_unpickle_in_result_handler": OWN_ERROR,
    "test_max_tasks_.*": NO_OPTION,
    "test_(terminate_workers|kill_workers|force_shutdown_workers).*": NO_METHOD,
}

# Every interpreter that the tests start runs this first, since some of them start scripts.
SITECUSTOMIZE = """
import concurrent.futures.process, test
import aiocomm

test.__path__.append({extra!r})

class ProcessPoolExecutor(aiocomm.Executor):
    def __init__(self, max_workers=None, mp_context=None, **keywords):
        super().__init__(max_workers, **keywords)

    @property
    def _broken(self):
        return self._thread.supervisor.make_refusal

concurrent.futures.ProcessPoolExecutor = ProcessPoolExecutor
"""

RUNNER = """
import re, sys, unittest

def cases_of(suite):
    for each in suite:
        yield from cases_of(each) if isinstance(each, unittest.TestSuite) else [each]

if __name__ == "__main__":
    try:
        import test.test_concurrent_futures as module
    except ModuleNotFoundError:
        sys.exit(77)
    chosen = [
        case
        for case in cases_of(unittest.defaultTestLoader.loadTestsFromModule(module))
        if "ProcessPoolSpawn" in type(case).__name__
        and not re.fullmatch(sys.argv[1], case._testMethodName)
    ]
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(chosen))
    sys.exit(not result.wasSuccessful())
"""


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_executor_passes_the_standard_library_s_tests(tmp_path):
    extra = Path(sys.prefix, "cpython-tests", "test")
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(extra=str(extra)))
    (tmp_path / "runner.py").write_text(RUNNER)
    # The tests start scripts with -I, which ignores PYTHONPATH, unless it is needed to run at all.
    variables = {"PYTHONPATH": str(tmp_path), "PYTHONHOME": sys.base_prefix}
    done = subprocess.run(
        [sys.executable, tmp_path / "runner.py", "|".join(DO_NOT_APPLY)],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    if done.returncode == 77:
        pytest.skip("this Python has no tests of its own; `make test-exhaustive` fetches Debian's")
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) >= 40, done.stderr
