"""Starts the engine's recording in a rank of `aiocomm run --trace`."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os

from aiocomm._fast import trace_into
from aiocomm.config import TRACE_VARIABLE


@functools.cache
def attach() -> None:
    """The variable names the launcher's process and the log's descriptor and inode.

    A process that a rank starts inherits the variable, and must not write to the log as well.
    """
    with contextlib.suppress(ValueError, OSError):
        launcher, descriptor, inode = map(int, os.environ.get(TRACE_VARIABLE, "").split())
        if os.getppid() == launcher and os.fstat(descriptor).st_ino == inode:
            trace_into(mmap.mmap(descriptor, 0))
            os.register_at_fork(after_in_child=lambda: trace_into(None))
