"""Lets one communicator at a time use NCCL on each GPU.

NCCL deadlocks unless all ranks launch in the same order, even on different communicators, and the
tasks of different processes keep no such order. So a collective is launched only once all its ranks
hold their GPUs.
"""

from __future__ import annotations

import threading
import time

# A communicator that has been closed is given this long to leave NCCL.
STUCK_AFTER_SECONDS = 5.0

_lock = threading.Lock()
_holders: dict[int, Reservation] = {}


class Reservation:
    """Any thread may release it, and more than once."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._abandoned_at: float | None = None

    def try_to_hold(self) -> bool:
        with _lock:
            return _holders.setdefault(self._device, self) is self

    def is_hopeless(self) -> bool:
        """Whether the GPU is held by a call of NCCL that may never return."""
        holder = _holders.get(self._device)
        since = None if holder is None else holder._abandoned_at
        return since is not None and time.monotonic() - since > STUCK_AFTER_SECONDS

    def abandon(self) -> None:
        self._abandoned_at = time.monotonic()

    def release(self) -> None:
        with _lock:
            if _holders.get(self._device) is self:
                del _holders[self._device]
