"""Where a rank can be reached, and where the rendezvous server is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from aiocomm._system.linux import machine
from aiocomm._text import clean
from aiocomm.address import Address
from aiocomm.collectives.ranks import list_ranks
from aiocomm.config import Options
from aiocomm.errors import ConfigError, ProtocolError

RECORDS_OUTCOME = "cards"
"""The word that starts the server's answer when it holds the records. The wire format fixes it."""

COLLECTIVES_VERSION = 2
"""Ranks with the same version choose the same algorithms, and so can run collectives together."""


class AddressRecord(NamedTuple):
    """What one rank tells all the others. It travels as a list of these fields."""

    address: str
    machine: str
    """The rank's `machine_key()`."""
    shares_memory: bool
    first_context: int
    """The number of the first of the contexts in which the rank receives."""
    version: int = COLLECTIVES_VERSION
    key: bytes = b""
    """Rank 0's is the secret in the job's invitations."""
    pid: int = 0


def read_record(record: Any) -> AddressRecord:
    match record:
        case [str(address), str(), bool(), int(), int(), bytes(), int()]:
            with contextlib.suppress(ConfigError):
                Address.parse(address)
                return AddressRecord(*record)
    raise ProtocolError("a rank sent an address record that cannot be read")


def version_conflict(records: Mapping[int, Any]) -> str | None:
    """Say why the ranks with these records, as they travel, cannot be one job. None if they can."""
    versions = {rank: _version_in(record) for rank, record in sorted(records.items())}
    newest = max(versions, key=versions.__getitem__)
    older = [rank for rank, version in versions.items() if version != versions[newest]]
    if not older:
        return None
    return (
        f"the ranks run different releases of aiocomm: that of {list_ranks(older)} is older than "
        f"that of rank {newest}. Install the same release for every rank of a job"
    )


def _version_in(record: Any) -> int:
    match record:
        case [_, _, _, _, int(version), *_]:
            return version
    return 1


@dataclass(frozen=True, repr=False)
class ServerInfo:
    """How to reach a job's rendezvous server. It has no `repr`, which would show the secret."""

    address: Address
    secret: str | None
    """If this is None, the ranks' own token or TLS guards the server."""
    host_rank: int | None = None
    """The rank that must run the server, or None if this rank only has to connect to it."""

    @classmethod
    def parse(cls, value: object) -> ServerInfo:
        """Read a `unique_id()`, or a plain address at which rank 0 will run the server."""
        secret = None
        if isinstance(value, str) and "@" in value:
            secret, _, value = clean(value).rpartition("@")
        address = Address.parse(value)
        if address.port == 0:
            raise ConfigError(
                "the rendezvous cannot be at port 0; choose a port, or use unique_id()"
            )
        return cls(address, secret or None, host_rank=None if secret else 0)


ServerLocator: TypeAlias = Callable[[Options], contextlib.AbstractAsyncContextManager[ServerInfo]]
"""Locates or starts the server with a launcher's help. The server is up inside the block."""


def machine_key() -> str:
    """Return text that is equal in processes that can expect to share memory.

    Those are processes with the same kernel, network namespace and user.
    """
    return f"{machine.boot_id()}/{machine.network_namespace()}/{os.geteuid()}"
