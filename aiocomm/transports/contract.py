"""How two workers agree on a link during their handshake. `Link` is the link's own contract."""

from __future__ import annotations

import abc
from typing import Any

from aiocomm._fast import Link
from aiocomm.errors import AiocommError


class UnavailableError(AiocommError):
    """This transport cannot join these two workers, so the next one is tried."""


class Offer(abc.ABC):
    """The listening side's half of one link that may be made."""

    terms: Any
    """What the dialling side needs in order to join. It travels as msgpack."""

    @abc.abstractmethod
    def complete(self, segment_size: int) -> Link:
        """The peer has joined: return this side's link, or raise `UnavailableError`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release whatever no link has taken over. Always called, once."""


class Transport(abc.ABC):
    """Makes links. A worker tries its transports in order, and TCP after them."""

    name: str
    device_version: int = 0
    features: frozenset[str] = frozenset()
    """Which of `use_device_rdma`, `sendrecv_in_order_128`, `write_in_order_128` and `device_p2p`
    its links provide."""

    @abc.abstractmethod
    def offer(self) -> Offer:
        """On the listening side, prepare for a peer, or raise `UnavailableError`."""

    @abc.abstractmethod
    def join(self, terms: Any, segment_size: int) -> Link:
        """On the dialling side, take up an offer, or raise `UnavailableError`."""
