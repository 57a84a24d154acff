"""torch's own tests of a backend: all those that Gloo runs on a CPU."""

import json
import subprocess
import sys

import pytest

from tests.launchers.jobs import ROOT

DO_NOT_APPLY = {
    "test_monitored_barrier_gloo": "It expects Gloo's wording.",
    "test_monitored_barrier_gloo_rank_0_timeout": "It expects Gloo's wording.",
    "test_monitored_barrier_gloo_subgroup": "It expects Gloo's wording.",
}


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_backend_passes_what_gloo_passes():
    def outcomes(*arguments):
        command = [sys.executable, "-m", "tests.torch_backend.torch_suite", *arguments]
        return json.loads(subprocess.check_output(command, cwd=ROOT))

    ours = outcomes("aiocomm")
    failed = [name for name in ours if ours[name].startswith("failed") and name not in DO_NOT_APPLY]
    theirs = outcomes("gloo", *failed) if failed else {}
    if only_ours := [f"{name} {ours[name]}" for name in failed if theirs[name] == "passed"]:
        pytest.fail("\n\n".join(only_ours), pytrace=False)
    assert list(ours.values()).count("passed") >= 80
