"""The dialling side of the handshake."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass

from aiocomm._text import quote_reason
from aiocomm.address import Address
from aiocomm.config import Options
from aiocomm.core import handshake
from aiocomm.core.connection import Connection
from aiocomm.core.fabric_handshake import FabricTrial
from aiocomm.core.handshake import Agreement, Challenge, Fields
from aiocomm.core.listener import RefusalError
from aiocomm.core.throttle import Throttle
from aiocomm.errors import (
    AiocommError,
    AuthenticationError,
    NotSupportedError,
    ProtocolError,
    peer_failure,
)
from aiocomm.transports import Transport, UnavailableError, sockets, tcp
from aiocomm.transports.wireup import HandshakeLink

log = logging.getLogger("aiocomm.endpoint")

_FIRST_RETRY_SECONDS = 0.005
_LONGEST_RETRY_SECONDS = 0.25
_SECONDS_PER_TARGET = 3.0  # A name may have several addresses, of which one never answers.
SECONDS_FOR_NEWS = 0.25
"""How long the news of a rank's failure is given to reach another rank."""


@dataclass(frozen=True)
class RankCall:
    """Marks a connection between two ranks of a job, whose listeners are known to have been up."""

    caller: int
    callee: int


class Dial:
    """Connects one endpoint: it reaches the listener, authenticates, and chooses a transport."""

    def __init__(
        self, endpoint: Connection, address: Address, call: RankCall | None = None
    ) -> None:
        self._endpoint = endpoint
        self._worker = endpoint._worker
        self._options = endpoint._worker._options
        self._address = address
        self._call = call
        self._timeout_reason = "it did not answer"
        self._introduced = False
        self._throttle = Throttle()
        self._join_throttle = Throttle()
        self.local_host = ""
        """This side's address on the route to the peer."""

    def start(self, timeout: float | None) -> None:
        """Run the handshake in the background. The endpoint reports how it ended."""

        def too_late() -> TimeoutError:
            return TimeoutError(
                f"could not connect to {self._endpoint._peer_name} within {timeout:g} s: "
                f"{self._timeout_reason}"
            )

        self._endpoint._run_handshake(self._run(), timeout, too_late)

    async def _run(self) -> None:
        try:
            await self._keep_trying()
        except OSError:
            if self._call is not None:
                # The rank may have left because another one failed. That news comes by way of its
                # neighbours, and must arrive first, or the wrong rank gets the blame.
                self._throttle.release()
                await asyncio.sleep(SECONDS_FOR_NEWS)
            raise
        finally:
            self._throttle.release()

    async def _keep_trying(self) -> None:
        name = self._endpoint._peer_name
        while True:
            link = HandshakeLink(await self._connect(), name)
            self._endpoint._wireup.auxiliary = link
            self._timeout_reason = "it took the connection but did not finish the handshake"
            try:
                return await self._shake_hands(link)
            except ConnectionError as error:
                if isinstance(error, AiocommError):
                    raise
                if self._call is None:
                    raise ProtocolError(
                        f"{name} ended the connection during the handshake; check the address, "
                        "and that worker's log"
                    ) from None
                if self._introduced:
                    raise
            # The rank dropped this connection while our loop was blocked, or its own connection
            # is late. If it has died instead, the next attempt will find that out.
            link.destroy()
            self._throttle.release()
            await asyncio.sleep(_FIRST_RETRY_SECONDS)

    async def _connect(self) -> socket.socket:
        delay = _FIRST_RETRY_SECONDS
        while True:
            await self._throttle.before_dialling(self._address.authority)
            try:
                sock = await self._connect_once()
            except OSError as error:
                if error.errno is None or error.errno in sockets.OUT_OF_RESOURCES or self._call:
                    raise
                self._timeout_reason = f"{error.strerror}; is a worker listening there?"
            else:
                self.local_host = sock.getsockname()[0]
                tcp.configure(sock, self._options.peer_timeout)
                return sock
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def _connect_once(self) -> socket.socket:
        try:
            targets = await sockets.resolve(self._address.host, self._address.port)
            await self._throttle.before_connecting()
            return await _connect_to(targets, self._options.peer_timeout if self._call else None)
        except BaseException:
            self._throttle.release()
            raise

    async def _shake_hands(self, link: HandshakeLink) -> None:
        endpoint = self._endpoint
        challenge = await _exchange_hellos(link, self._options, self._address)
        call = self._call and [self._address.uid, self._call.caller]
        await link.send(proof=challenge.proof(), call=call, **handshake.introduce(self._worker))
        introduction = await handshake.receive(link)
        self._introduced = True
        if introduction.optional("refused", str) is not None:
            return await self._on_refusal(introduction)
        challenge.check(introduction)
        agreement = handshake.read_introduction(endpoint, link, introduction)
        credit = endpoint._first_credit()
        reasons = []
        for transport in self._worker._transports:
            try:
                return await self._join(link, transport, introduction, agreement, credit)
            except UnavailableError as error:
                reasons.append(f"{transport.name}: {error}")
            finally:
                self._join_throttle.release()
        with FabricTrial(endpoint, link, agreement) as fabric:
            try:
                if self._options.fabric != "off":
                    await fabric.lead(introduction)
            except UnavailableError as error:
                reasons.append(f"ofi: {error}")
            if not fabric.has_succeeded:
                endpoint._fallback_reason = "; ".join(reasons) or "shared_memory is off"
                self._worker._check_tcp_will_do(endpoint._fallback_reason)
            await self._keep_connection(link, fabric, introduction.required("watch", bytes), credit)

    async def _join(
        self,
        link: HandshakeLink,
        transport: Transport,
        introduction: Fields,
        agreement: Agreement,
        credit: tuple[int, int, int],
    ) -> None:
        """Move the endpoint to `transport`, or raise `UnavailableError`."""
        endpoint = self._endpoint
        terms = introduction.required("offers", dict).get(transport.name)
        if terms is None:
            lacking = introduction.required("lacking", dict).get(transport.name)
            raise UnavailableError(f"the peer: {quote_reason(lacking or 'off')}")
        await self._join_throttle.before_joining(endpoint.peer.uid)
        try:
            chosen = endpoint._wireup.chosen = transport.join(terms, agreement.segment_size)
        except OSError as error:
            raise UnavailableError(str(error)) from None
        await link.send(choice=transport.name, credit=credit)
        answer = await handshake.receive(link)
        if (declined := answer.optional("declined", str)) is not None:
            endpoint._discards.add(chosen).stop_waiting()
            endpoint._wireup.chosen = None
            raise UnavailableError(f"the peer: {quote_reason(declined)}")
        link.hang_up()
        endpoint._establish(chosen, handshake.read_credit(answer))

    async def _keep_connection(
        self, link: HandshakeLink, fabric: FabricTrial, key: bytes, credit: tuple[int, int, int]
    ) -> None:
        """Establish the endpoint on the handshake's connection, alone or beside the fabric."""
        with contextlib.ExitStack() as undo:
            watch = undo.enter_context(contextlib.closing(tcp.Watch()))
            target = sockets.Target(link.socket.family, link.socket.getpeername())
            if not sockets.is_loopback(target.address[0]):
                await self._connect_watch(watch, target, key)
            reason = self._endpoint._fallback_reason
            await link.send(choice="tcp", credit=credit, reason=reason, fabric=fabric.has_succeeded)
            answer = await handshake.receive(link)
            if (declined := answer.optional("declined", str)) is not None:
                raise NotSupportedError(f"{link.peer_name}: {quote_reason(declined)}")
            their_credit = handshake.read_credit(answer)
            undo.pop_all()
        self._endpoint._establish(fabric.take_over(watch), their_credit)

    async def _connect_watch(self, watch: tcp.Watch, target: sockets.Target, key: bytes) -> None:
        """Open the second, idle connection, whose keepalive probes detect a silent host."""
        link = HandshakeLink(await sockets.connect(target), self._endpoint._peer_name)
        try:
            tcp.configure(link.socket, self._options.peer_timeout)
            await _open(link, self._options, self._address, watch=key)
            watch.adopt(link.take_socket())
        except ConnectionResetError:
            # The peer dropped it while our loop was blocked. The data connection may still work.
            pass
        finally:
            link.destroy()

    async def _on_refusal(self, refusal: Fields) -> None:
        reason, name = refusal.required("refused", str), refusal.sender
        if reason == "token":
            raise AuthenticationError(f"{name} holds another token; give both sides the same one")
        if self._call is None:
            raise ProtocolError(f"{name} refused the connection: {quote_reason(reason)}")
        if reason != "crossed":
            raise peer_failure(name, "it has left the job", self._call.callee)
        # Both ranks dialled at once. The peer's connection wins, and cancels this when it comes.
        await asyncio.sleep(_LONGEST_RETRY_SECONDS)
        self._introduced = False
        raise ConnectionResetError("its own connection did not come")


async def dial_lifeline(options: Options, address: Address, caller: int) -> socket.socket:
    """Connect rank `caller` to the rank at `address`, and leave nothing unread on either side.

    The socket resets when it is closed, until its new owner changes that. The peer may hold the
    lifeline before this side knows, and would take an orderly end for this rank's death.
    """
    targets = await sockets.resolve(address.host, address.port)
    link = HandshakeLink(await _connect_to(targets, options.peer_timeout), address.authority)
    try:
        tcp.reset_on_close(link.socket, True)
        tcp.configure(link.socket, options.peer_timeout)
        challenge = await _exchange_hellos(link, options, address)
        await link.send(proof=challenge.proof(), lifeline=[address.uid, caller])
        answer = await handshake.receive(link)
        if not answer.optional("lifeline", bool):
            raise ProtocolError(f"{link.peer_name} refused the lifeline")
        challenge.check(answer)
        return link.take_socket()
    finally:
        link.destroy()


async def knock(
    options: Options, address: Address, words: Callable[[Challenge], list[object]]
) -> HandshakeLink:
    """Connect a newcomer to the rank at `address`, or raise that rank's `RefusalError`."""
    targets = await sockets.resolve(address.host, address.port)
    link = HandshakeLink(await _connect_to(targets, options.peer_timeout), address.authority)
    with contextlib.ExitStack() as undo:
        undo.callback(link.destroy)
        tcp.configure(link.socket, options.peer_timeout)
        challenge = await _exchange_hellos(link, options, address)
        await link.send(proof=challenge.proof(), knock=[address.uid, *words(challenge)])
        answer = await handshake.receive(link)
        if (reason := answer.optional("refused", str)) not in (None, "token"):
            raise RefusalError(reason)
        challenge.check(answer)
        answer.required("knock", bool)
        undo.pop_all()
    return link


async def _connect_to(targets: list[sockets.Target], timeout: float | None) -> socket.socket:
    *others, last = targets
    for target in others:
        try:
            return await sockets.connect(target, _SECONDS_PER_TARGET)
        except OSError as error:
            if error.errno is None:  # The handshake's own deadline has passed.
                raise
    return await sockets.connect(last, _SECONDS_PER_TARGET if others else timeout)


async def _open(
    link: HandshakeLink, options: Options, address: Address, **first_message: object
) -> None:
    if options.tls is not None:
        await link.secure(options.tls, address.host)
    await link.send(**first_message)


async def _exchange_hellos(link: HandshakeLink, options: Options, address: Address) -> Challenge:
    challenge = Challenge(options.token, dialling=True)
    await _open(link, options, address, **challenge.hello())
    hello = await handshake.receive(link)
    if hello.optional("tls", bool):
        raise handshake.tls_mismatch(link.peer_name, has_tls=False)
    challenge.read_hello(hello)
    return challenge
