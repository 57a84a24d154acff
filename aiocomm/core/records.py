"""What workers and endpoints report about themselves and their peers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    """The other side of an endpoint, as it introduced itself. Before that, all is zero or empty."""

    uid: int = 0
    host_id: int = 0
    connection_id: int | None = None
    device_version: int = 0
    capabilities: frozenset[str] = frozenset()
    certificate_names: tuple[str, ...] = ()
    """With TLS, its certificate's DNS and IP names, or else the common name. These are proven."""


@dataclass(frozen=True)
class EndpointStatistics:
    transport: str
    fallback_reason: str | None
    """Why the endpoint uses TCP or TLS, if it does."""
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    queued_sends: int
    """Sends that have not left whole yet."""
    unread_messages: int
    unread_bytes: int
    """What counts towards `max_unread_bytes`."""
    staging_copies: int
    """Frames whose payload was copied once more than the transport itself needs."""
    retries: int
    """Immediate second tries at a link that had no room; see `rnr_retry`."""


@dataclass(frozen=True)
class WorkerStatistics:
    transports: tuple[str, ...]
    endpoints: int
    unaccepted_endpoints: int
    handshakes: int
    discards: int
    open_requests: int
    """Requests that are held but were not awaited, cancelled or released."""
    unread_messages: int
    unread_bytes: int
    committed_bytes: int
    """What counts towards `max_worker_unread_bytes`: unread bytes, and credit that peers hold."""
