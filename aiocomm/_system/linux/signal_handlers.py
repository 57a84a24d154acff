"""Undoing what a library does to the process's signal handlers."""

from __future__ import annotations

import contextlib
import ctypes
import signal
from collections.abc import Iterator

_SIGACTION_BYTES = 256  # It is more than any C library's structure has.

_libc = ctypes.PyDLL(None)


@contextlib.contextmanager
def handlers_kept() -> Iterator[None]:
    """Put the handlers back afterwards. `signal.signal` could do that only on the main thread."""
    saved = {
        number: ctypes.create_string_buffer(_SIGACTION_BYTES)
        for number in (
            *(signal.SIGINT, signal.SIGTERM),
            *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT),
        )
    }
    for number, action in saved.items():
        _libc.sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            _libc.sigaction(number, action, None)
