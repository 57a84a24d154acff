"""The keys with which peers read and write a worker's regions through the provider.

A provider cannot be asked whether a write is under way. So a closed region stays registered, and
its memory stays alive, until each peer has said that it has stopped using the key.
"""

from __future__ import annotations

from typing import NamedTuple

from aiocomm._fast import Exposure, FabricLink, FabricPort, RegionView, critical


class Lease(NamedTuple):
    """A peer's access to one region. It lasts until the owner next revokes any lease of theirs."""

    address: int
    key: int
    nbytes: int
    writable: bool
    revocations: int


class Leases:
    """The owner's side."""

    def __init__(self, port: FabricPort) -> None:
        self._port = port
        self._exposures: dict[bytes, Exposure] = {}
        self._holders: dict[bytes, set[FabricLink]] = {}
        self._revoked: dict[FabricLink, dict[int, Exposure]] = {}
        self._in_doubt: set[bytes] = set()  # A holder's link has ended without a word.

    def grant(self, link: FabricLink, key: bytes, view: RegionView) -> Lease | None:
        exposure = self._exposures.get(key) or Exposure(self._port, view)
        if (registered := exposure.register()) is None:
            return None
        self._exposures[key] = exposure
        self._holders.setdefault(key, set()).add(link)
        return Lease(*registered, view.nbytes, view.writable, link.revocations)

    @critical
    def revoke(self, key: bytes) -> None:
        if (exposure := self._exposures.pop(key, None)) is None:
            return
        for link in self._holders.pop(key):
            link.revoke_leases()
            self._revoked.setdefault(link, {})[link.revocations] = exposure
        for link in list(self._revoked):
            if link.revocations in self._revoked[link]:
                link.await_release()
            self.on_release(link)
        if key in self._in_doubt:
            self._in_doubt.remove(key)
            self._port.close()

    def on_release(self, link: FabricLink) -> None:
        revoked = self._revoked.pop(link, {})
        if kept := {count: each for count, each in revoked.items() if count > link.releases}:
            self._revoked[link] = kept

    def on_link_ended(self, link: FabricLink) -> None:
        self.on_release(link)
        for key, holders in self._holders.items():
            if link in holders and link.releases <= link.revocations:
                self._in_doubt.add(key)
            holders.discard(link)
        if link in self._revoked:
            self._port.close()
            del self._revoked[link]

    def on_port_closed(self) -> None:
        """Every key is void, and the provider has let go of everything."""
        for link in set().union(*self._holders.values()):
            link.revoke_leases()
        self.clear()

    def clear(self) -> None:
        for table in self._exposures, self._holders, self._revoked, self._in_doubt:
            table.clear()
