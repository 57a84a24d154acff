"""Selecting a GPU on a thread, without opening a context on any other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from cupy.cuda import driver, runtime


@contextlib.contextmanager
def selected(device: int) -> Iterator[None]:
    """Select `device` for the block. A thread that had used no GPU keeps it.

    Such a thread reports GPU 0. CuPy's `Device` would select that at its exit, and selecting a GPU
    opens a context there, which takes hundreds of megabytes.
    """
    previous = runtime.getDevice()
    had_context = bool(driver.ctxGetCurrent())
    runtime.setDevice(device)
    try:
        yield
    finally:
        if had_context and previous != device:
            runtime.setDevice(previous)
