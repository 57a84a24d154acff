"""A call to a pool's process, from when it is made until its outcome is known."""

from __future__ import annotations

from typing import Protocol

from aiocomm._kernels.claims import Claim
from aiocomm.core.worker import Endpoint
from aiocomm.pools.protocol import CALL
from aiocomm.pools.values.forms import CallParts, Packed, size_of


class Holder(Protocol):
    """What has a call now: the queue in which it waits, or the process that it was sent to."""

    def give_up(self, call: PendingCall) -> None: ...


class PendingCall(Claim):
    """A subclass hands the outcome to whoever made the call. It hears at most one."""

    __slots__ = (
        "deaths",
        "holder",
        "is_wanted",
        "mode",
        "nbytes",
        "packed",
        "revisions",
        "slot",
        "target",
        "upload",
        "upload_place",
    )

    def __init__(self, parts: CallParts) -> None:
        self.mode = CALL
        self.target, self.packed, self.revisions, upload = parts
        self.upload_place = upload[0] if upload else None
        self.upload = upload[1] if upload else None
        self.nbytes = size_of(self.packed) if self.packed[1] else len(self.packed[0])
        self.slot: int | None = None
        """The only process that may run it, or that one's replacement."""
        self.holder: Holder | None = None
        self.is_wanted = True
        self.deaths: tuple[float, ...] = ()
        """When processes have died with this as the next call that they would run."""

    def abandon(self) -> bool:
        """Make sure that it never starts, or else ask its process to stop. It hears no outcome."""
        self.is_wanted = False
        self.cancel()
        if self.holder is not None:
            self.holder.give_up(self)
        return True

    def fail(self, error: BaseException) -> None:
        """End it here, without waiting for its process."""
        if self.is_wanted and not self.is_cancelled:
            self.on_loss(error)
        self.abandon()

    def on_sent(self, endpoint: Endpoint) -> None:
        """It has been sent there, and may yet be taken back."""

    def on_streaming(self, endpoint: Endpoint) -> None:
        """Its items can be read."""

    def on_loss(self, error: BaseException) -> None:
        """It has failed, and not because its target raised."""
        self.on_error(error)

    def on_result(self, packed: Packed) -> None:
        raise NotImplementedError

    def on_error(self, error: BaseException) -> None:
        raise NotImplementedError
