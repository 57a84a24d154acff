"""Locks on bytes of a file that belong to an open file description, and not to a process.

The kernel keeps such a lock while any descriptor of the description exists, even one that is in
flight in a socket, and drops it with the last one.
"""

from __future__ import annotations

import fcntl
import os
import struct

from aiocomm._system.linux import abi

_FLOCK = struct.Struct("hhqqi4x")


def try_shared(descriptor: int, start: int, length: int) -> bool:
    """Take a read lock. Return false if another description has a write lock there."""
    return _set(descriptor, fcntl.F_RDLCK, start, length)


def try_exclusive(descriptor: int, start: int, length: int) -> bool:
    """Take a write lock. Return false if another description has any lock there."""
    return _set(descriptor, fcntl.F_WRLCK, start, length)


def unlock(descriptor: int, start: int, length: int) -> None:
    """Drop this description's locks on those bytes."""
    _set(descriptor, fcntl.F_UNLCK, start, length)


def is_locked_by_others(descriptor: int, start: int = 0, length: int = 0) -> bool:
    """Whether another description has a lock on those bytes, or by default anywhere in the file."""
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    answer = fcntl.fcntl(descriptor, abi.F_OFD_GETLK, query)
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _set(descriptor: int, kind: int, start: int, length: int) -> bool:
    try:
        fcntl.fcntl(descriptor, abi.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except BlockingIOError:
        return False
    return True
