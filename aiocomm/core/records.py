"""What workers and endpoints report about themselves and their peers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Peer:
    """The other side of an endpoint, as it introduced itself.

    Until the handshake is over, every field is zero or empty.

    Attributes:
        uid: The `uid` of the peer's worker.
        host_id: The `host_id` of the peer's worker, or 0 if it has none.
        connection_id: A random number that the peer chose for this connection, if it sent one.
        device_version: The highest `device_version` among the peer's transports.
        capabilities: The peer's `capabilities` option.
        certificate_names: With TLS, the DNS and IP names in the peer's certificate, or else its
            common name. Unlike the other fields, these are proven.
    """

    uid: int = 0
    host_id: int = 0
    connection_id: int | None = None
    device_version: int = 0
    capabilities: frozenset[str] = frozenset()
    certificate_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class EndpointStatistics:
    """An endpoint's counters at one moment.

    Attributes:
        transport: The name of its transport.
        fallback_reason: Why it uses TCP or TLS, if it does, or why it has given up its fabric.
        messages_sent: The number of messages that it has sent.
        bytes_sent: Their size.
        messages_received: The number of messages that have arrived.
        bytes_received: Their size.
        queued_sends: The number of sends that have not left whole yet.
        unread_messages: The number of messages that wait for a receive.
        unread_bytes: The bytes that count towards `max_unread_bytes`.
        staging_copies: The number of frames whose payload was copied once more than the transport
            itself needs.
        retries: The number of immediate second tries at a link that had no room. See `rnr_retry`.
    """

    transport: str
    fallback_reason: str | None
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    queued_sends: int
    unread_messages: int
    unread_bytes: int
    staging_copies: int
    retries: int


@dataclass(frozen=True)
class Pending:
    """An operation that is under way.

    Attributes:
        kind: `"send"`, `"recv"`, `"flush"`, `"call"`, `"stream"` for a wait for its next item,
            `"handler"`, `"arguments"` or `"reply"` for those of a call that have not left yet,
            `"remote memory"`, or the name of a collective.
        peer: The endpoint, or for a communicator the rank. It is `ANY` for a receive from any
            source, and None for a collective.
        tag: The tag of a message, or the number of a collective. Otherwise it is None.
        size: The bytes that are sent or being received, or else that the receive's buffer holds.
            It is None if that is not known.
        age: The seconds since it was started.
        name: The handler's name, for a call or a handler.
        mask: A receive's mask, if it has one.
        waits_for: For a send, what holds it up.
        unread_tags: For a receive, the tags of up to 16 of that peer's unread messages.
    """

    kind: str
    peer: Any
    tag: int | None
    size: int | None
    age: float
    name: str | None = None
    mask: int | None = None
    waits_for: str | None = None
    unread_tags: tuple[int, ...] = ()


@dataclass(frozen=True)
class HandlerStatistics:
    """One handler's counters, since it was registered.

    Attributes:
        calls: The number of calls that have ended, in whatever way.
        errors: How many of those raised, or gave a result that could not be sent.
        running: The number of calls that have started, and whose reply has not left yet.
        waiting: The number of calls that have arrived, and have not started.
        seconds: The total time of the calls that have ended, from start to result.
        histogram: For each upper bound in seconds, how many of those calls took longer than the
            bound before it and no longer than this one. The last bound is infinity.
    """

    calls: int
    errors: int
    running: int
    waiting: int
    seconds: float
    histogram: dict[float, int] = field(hash=False)


@dataclass(frozen=True)
class WorkerStatistics:
    """What a worker holds at one moment.

    Attributes:
        transports: The names of its transports, in the order in which it tries them.
        endpoints: The number of endpoints that are open, are ending or have unread messages.
        unaccepted_endpoints: How many of those wait for `accept`.
        handshakes: The number of handshakes under way, in either direction.
        discards: The number of links that are being flushed and destroyed.
        open_requests: The number of requests that were not awaited, cancelled or released.
        unread_messages: The number of messages that wait for a receive, over all endpoints.
        unread_bytes: The bytes that are held for them.
        committed_bytes: The bytes that count towards `max_worker_unread_bytes`, which are the
            unread bytes and the credit that peers hold.
        handlers: Each handler's counters, by its name. Comparing two records leaves them out.
    """

    transports: tuple[str, ...]
    endpoints: int
    unaccepted_endpoints: int
    handshakes: int
    discards: int
    open_requests: int
    unread_messages: int
    unread_bytes: int
    committed_bytes: int
    handlers: dict[str, HandlerStatistics] = field(default_factory=dict, compare=False)
