"""A worker's one endpoint on a fabric, and the links that share it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

from aiocomm._fast import Engine, FabricLink, FabricPort, critical
from aiocomm._system.linux import abi
from aiocomm._system.linux.shm_names import ShmName
from aiocomm.transports import sockets
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.fabric import opening
from aiocomm.transports.fabric.leases import Leases
from aiocomm.transports.forking import close_in_forked_child

log = logging.getLogger("aiocomm.fabric")

_OVER_IP = ("tcp", "net", "udp", "sockets")
# Removing an address is not safe in every provider while packets from it may be under way. So the
# addresses of former peers stay, until there are so many that a new endpoint is worth its cost.
_MOST_FORMER_PEERS = 4096
_MOST_FORMER_PEERS_OF_SHM = 32
_MOST_PEERS_OF_SHM = 250  # It has 256 places, and does not check.

_shm_ports: dict[bytes, Port] = {}


class Port(FabricPort):
    """Opens the endpoint, and opens it again whenever the engine has had to close it.

    Raises:
        UnavailableError: The provider cannot be opened, or lacks one of `features`.
    """

    def __init__(self, engine: Engine, provider: str, features: set[str]) -> None:
        self._doorbell = abi.eventfd()
        super().__init__(engine, engine.links, self._doorbell)
        self.provider = provider
        self.links: set[OfiLink] = set()
        self.leases = Leases(self)
        self.opened: opening.Opened | None = None
        self._engine = engine
        self._features = features
        self._loop = asyncio.get_running_loop()
        self._is_over_ip = provider.partition(";")[0] in _OVER_IP
        self._host: str | None = None
        self._peers: dict[bytes, int] = {}
        self._cleanup = contextlib.ExitStack()
        self._loop.add_reader(self._doorbell, self._on_doorbell)
        try:
            if not self._is_over_ip:
                self._open()
            elif features:
                raise UnavailableError(f"{provider} lacks {', '.join(sorted(features))}")
        except BaseException:
            self.end()
            raise

    def new_link(self, local_host: str, segment_size: int, in_process: bool) -> OfiLink:
        """Make a link for a handshake that runs from `local_host`."""
        if self._is_over_ip and self._must_move_to(local_host):
            self.close()
            self._host = local_host
        most = _MOST_FORMER_PEERS_OF_SHM if self.provider == "shm" else _MOST_FORMER_PEERS
        if len(self._peers) > len(self.links) + most:
            self.close()
        if not self.is_open:
            self._open()
        return OfiLink(self, segment_size, in_process)

    def _must_move_to(self, host: str) -> bool:
        """A provider that runs over IP listens on one address, which need not suit a new peer."""
        if self._host is None or host == self._host or not self.links:
            return host != self._host
        return sockets.is_loopback(self._host) and not sockets.is_loopback(host)

    def find_peer(self, address: bytes) -> int:
        if not self.is_open:
            self._open()
        if address not in self._peers:
            # shm takes a short cut to an endpoint that this process, or its parent, has opened. In
            # libfabric 2.6 that crashes, unless each side has greeted the other.
            neighbour = _shm_ports.get(address)
            if neighbour is not None and neighbour._engine.forked:
                raise UnavailableError("shm cannot reach the process that this one was forked from")
            if self.provider == "shm" and len(self._peers) == _MOST_PEERS_OF_SHM:
                raise UnavailableError(f"shm has room for only {_MOST_PEERS_OF_SHM} peers")
            assert self.opened is not None
            if (peer := self.insert(opening.pad_address(self.opened, address))) is None:
                raise UnavailableError(f"{self.provider} does not accept the peer's address")
            self._peers[address] = peer
            if neighbour is not None and neighbour.is_open:
                place_there = neighbour.find_peer(self.opened.address)
                self.trade_greetings(self._peers[address], neighbour, place_there)
        return self._peers[address]

    def end(self) -> None:
        super().end()
        self._cleanup.close()
        self.leases.clear()
        self._loop.remove_reader(self._doorbell)
        os.close(self._doorbell)

    @critical
    def _open(self) -> None:
        self._cleanup.close()
        self._peers.clear()
        self.leases.on_port_closed()
        source = self._host
        if self.provider == "shm":
            name = close_in_forked_child(ShmName())
            self._cleanup.callback(name.close)
            source = name.text
        opened = self.opened = opening.open_endpoint(self.provider, source, self._features)
        if not self.open(opened):
            self.close()
            raise UnavailableError(
                f"{self.provider} cannot register its receive buffers; raise `ulimit -l`"
            )
        if self.provider == "shm":
            _shm_ports[opened.address] = self
            self._cleanup.callback(_shm_ports.pop, opened.address)
        if opened.wait_descriptor is not None:
            # The engine may close the provider's own at a point where it cannot tell the loop.
            descriptor = os.dup(opened.wait_descriptor)
            self._cleanup.callback(os.close, descriptor)
            self._cleanup.callback(self._loop.remove_reader, descriptor)
            self._loop.add_reader(descriptor, self.on_readable)
        for link in list(self.links):
            link.on_port_opened()

    def _on_doorbell(self) -> None:
        if self._engine.forked:
            return
        with contextlib.suppress(BlockingIOError):
            os.read(self._doorbell, 8)
        if not self.is_open:
            self._reopen()
        self.wake()

    @critical
    def _reopen(self) -> None:
        self._cleanup.close()
        self.leases.on_port_closed()
        if not self.links or self.opened is None:
            return
        log.info("opening %s again, having closed it to take a buffer back", self.provider)
        try:
            self._open()
        except (UnavailableError, OSError) as error:
            self.opened = None  # The next handshake tries again.
            for link in list(self.links):
                link.give_up(str(error))


class OfiLink(FabricLink):
    """A link that follows its own port, and its peer's, from one address to the next."""

    def __init__(self, port: Port, segment_size: int, in_process: bool) -> None:
        super().__init__(port, segment_size, in_process)
        self.port = port
        self.on_fallback: Callable[[str], None] | None = None
        """It is set once the link carries an endpoint."""
        self._peer_address: bytes | None = None
        self._announced: bytes | None = None
        port.links.add(self)

    def describe(self) -> list[Any]:
        """Return what the peer's link needs of this one."""
        opened = self.port.opened
        if opened is None:
            raise UnavailableError(f"{self.port.provider} could not be opened again")
        terms, self._announced = opened.terms, opened.address
        return [opened.address, self.token, terms.packet_size, terms.longest_transfer]

    def meet(self, description: object) -> None:
        """Take what the peer's `describe` gave."""
        match description:
            case [bytes(address), int(token), int(packet_size), int(longest)] if (
                token >= 0 and packet_size >= opening.SMALLEST_PACKET and longest > 0
            ):
                self._peer_address = address
                self.set_peer(address, self.port.find_peer)
            case _:
                raise UnavailableError("the peer's terms are malformed")
        assert self.port.opened is not None
        terms = self.port.opened.terms
        self.agree(token, min(packet_size, terms.packet_size))
        self.set_extents(terms.least_pickup, min(longest, terms.longest_transfer))

    def on_port_opened(self) -> None:
        if self._peer_address is not None:
            self.on_peer_moved(self._peer_address)
        self._announced = None
        if self.on_fallback is not None:
            self.catch_up()

    def give_up(self, reason: str) -> None:
        if self.on_fallback is not None:
            self.on_fallback(reason)

    def destroy(self) -> None:
        super().destroy()
        self.on_fallback = None
        self.port.links.discard(self)
        self.port.leases.on_link_ended(self)

    # The engine calls the methods below by name.

    def catch_up(self) -> None:
        """Tell the peer if the port has moved, which it may have since the handshake said where."""
        opened = self.port.opened
        if opened is not None and opened.address != self._announced:
            self._announced = opened.address
            self.announce(opened.address)

    def on_peer_moved(self, address: bytes) -> None:
        self._peer_address = address
        try:
            self.set_peer(address, self.port.find_peer)
        except (UnavailableError, OSError) as error:
            self.give_up(str(error))

    def on_fabric_lost(self) -> None:
        self.give_up(f"packets no longer get through {self.port.provider}")

    def on_release(self) -> None:
        self.port.leases.on_release(self)
