"""Processes that run the released commit."""

import os

import pytest

from tests.support import peer_process

RELEASED_TREE = os.environ.get("RELEASED_TREE")

needs_released_tree = pytest.mark.skipif(not RELEASED_TREE, reason="`make test-released` runs this")

CHECK_RELEASE = """
    for module in aiocomm, aiocomm._fast:
        assert os.path.samefile(os.path.dirname(module.__file__), "aiocomm"), module"""


def released_process(body, **constants):
    prefix = ["env", f"--chdir={RELEASED_TREE}", "PYTHONPATH=."]
    return peer_process(CHECK_RELEASE + body, prefix=prefix, **constants)
