"""The listening side of the handshake."""

from __future__ import annotations

import contextlib
import logging
import secrets
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from aiocomm._fast import Link, Request
from aiocomm._text import quote_reason
from aiocomm.core import handshake
from aiocomm.core.acceptor import Acceptor
from aiocomm.core.configured_worker import ConfiguredWorker
from aiocomm.core.connection import Connection
from aiocomm.core.fabric_handshake import FabricTrial
from aiocomm.core.handshake import HANDSHAKE_SECONDS, Challenge, Fields
from aiocomm.errors import AuthenticationError, NotSupportedError, ProtocolError
from aiocomm.transports import Offer, UnavailableError, tcp
from aiocomm.transports.wireup import HandshakeLink

log = logging.getLogger("aiocomm.listener")

_EndpointT = TypeVar("_EndpointT", bound=Connection)


class RefusalError(Exception):
    """Refuses a peer that has dialled. Its text is sent to that peer."""


class Listener(Generic[_EndpointT]):
    """Runs the handshake of each incoming connection, whether or not anyone calls `accept`.

    Args:
        worker: The worker that listens.
        sock: Its listening socket, which the listener takes over.
        new_endpoint: Makes the endpoint for a peer that has authenticated, given its name.
        on_endpoint: Gets that endpoint at the end of its handshake.
    """

    def __init__(
        self,
        worker: ConfiguredWorker,
        sock: socket.socket,
        new_endpoint: Callable[[str], _EndpointT],
        on_endpoint: Callable[[_EndpointT], None],
    ) -> None:
        self._worker = worker
        self._new_endpoint = new_endpoint
        self._on_endpoint = on_endpoint
        self._watches: dict[bytes, tcp.Watch] = {}
        self._transports = worker._transports  # They are kept so that offers can share a socket.
        self.on_rank_call: Callable[[int], _EndpointT] | None = None
        """Gives the endpoint for a rank that dials, or raises `RefusalError`."""
        self.on_lifeline: Callable[[int], Callable[[socket.socket], None]] | None = None
        """Gives what takes over a rank's idle connection, or raises `RefusalError`."""
        self.on_knock: Callable[[list[Any], Challenge], Callable[[HandshakeLink], None]] | None
        """Gives what takes over a newcomer's connection, or raises `RefusalError`."""
        self.on_knock = None
        self._acceptor = Acceptor(worker, sock, self._start_authenticating)

    @property
    def unauthenticated(self) -> int:
        """How many connections have no endpoint yet."""
        return self._acceptor.unauthenticated

    def accept_waiting(self) -> int:
        """Start the handshakes of the connections that wait. Return how many have ever come."""
        return self._acceptor.accept_waiting()

    def close(self) -> None:
        """Close the socket, and drop the connections that have no endpoint yet."""
        self._acceptor.close()

    async def _receive(self, link: HandshakeLink) -> Fields:
        fields = await handshake.receive(link)
        self._acceptor.note_progress()
        return fields

    def _start_authenticating(self, link: HandshakeLink) -> Request[None]:
        steps = self._authenticate(link)
        return self._worker._engine.run(steps, "handshake", HANDSHAKE_SECONDS, _too_slow)

    async def _authenticate(self, link: HandshakeLink) -> None:
        """Nothing is set aside for a connection until it has passed the challenge."""
        with contextlib.ExitStack() as undo:
            undo.callback(link.destroy)
            try:
                if await self._admit(link):
                    undo.pop_all()
            except (AuthenticationError, ProtocolError, TimeoutError) as error:
                log.warning("dropped a connection from %s: %s", link.peer_name, error)
            except OSError as error:
                log.debug("%s left during the handshake: %s", link.peer_name, error)
            finally:
                self._acceptor.forget(link)

    async def _admit(self, link: HandshakeLink) -> bool:
        """Check the peer's token, and return whether `link` has a new owner."""
        await self._secure(link)
        hello = await self._receive(link)
        if (key := hello.optional("watch", bytes)) is not None:
            if watch := self._watches.pop(key, None):
                watch.adopt(link.take_socket())
            return False
        challenge = Challenge(self._worker._options.token, dialling=False)
        await link.send(**challenge.hello())
        challenge.read_hello(hello)
        introduction = await self._receive(link)
        try:
            challenge.check(introduction)
            if (lifeline := introduction.optional("lifeline", list)) is not None:
                await self._take_lifeline(link, lifeline, challenge.proof())
                return False
            if (knock := introduction.optional("knock", list)) is not None:
                await self._take_knock(link, knock, challenge)
                return True
            endpoint = self._endpoint_for(link, introduction.optional("call", list))
        except AuthenticationError:
            await link.send(refused="token")
            raise
        except RefusalError as refusal:
            await link.send(refused=str(refusal))
            return False
        endpoint._wireup.auxiliary = link
        in_job = endpoint._job_rank is not None
        endpoint._run_handshake(
            self._negotiate(endpoint, link, challenge.proof(), introduction),
            self._worker._options.timeout if in_job else HANDSHAKE_SECONDS,
            _too_slow,
        )
        return True

    async def _secure(self, link: HandshakeLink) -> None:
        tls = self._worker._options.tls
        if await link.opens_with_tls() != (tls is not None):
            # This goes in plaintext, from which either kind of peer learns what is wrong.
            await link.send(tls=tls is not None)
            raise handshake.tls_mismatch(link.peer_name, has_tls=tls is not None)
        if tls is not None:
            await link.secure(tls)
            self._acceptor.note_progress()

    async def _take_lifeline(self, link: HandshakeLink, call: list[object], proof: bytes) -> None:
        match call:
            case [self._worker.uid, int(rank)] if self.on_lifeline is not None:
                adopt = self.on_lifeline(rank)
                # Once it has this answer, the peer takes an orderly end for this rank's death.
                tcp.reset_on_close(link.socket, True)
                await link.send(proof=proof, lifeline=True)
                adopt(link.take_socket())
            case _:
                raise RefusalError("no such job here")

    async def _take_knock(
        self, link: HandshakeLink, knock: list[Any], challenge: Challenge
    ) -> None:
        match knock:
            case [self._worker.uid, *words] if self.on_knock is not None:
                adopt = self.on_knock(words, challenge)
                await link.send(proof=challenge.proof(), knock=True)
                adopt(link)
            case _:
                raise RefusalError("no such job here")

    def _endpoint_for(self, link: HandshakeLink, call: list[object] | None) -> _EndpointT:
        match call:
            case None:
                return self._new_endpoint(link.peer_name)
            case [self._worker.uid, int(rank)] if self.on_rank_call is not None:
                return self.on_rank_call(rank)
        raise RefusalError("no such job here")

    async def _negotiate(
        self, endpoint: _EndpointT, link: HandshakeLink, proof: bytes, introduction: Fields
    ) -> None:
        """Offer every transport, and establish the endpoint on the one that the peer chooses."""
        agreement = handshake.read_introduction(endpoint, link, introduction)
        key = secrets.token_bytes(16)
        watch = self._watches[key] = tcp.Watch(lambda: self._watches.pop(key, None))
        with contextlib.ExitStack() as release_offers, contextlib.ExitStack() as release_watch:
            release_watch.callback(watch.close)
            release_offers.enter_context(self._acceptor.negotiating())
            offers, lacking = self._make_offers(release_offers)
            fabric = release_offers.enter_context(FabricTrial(endpoint, link, agreement))
            await link.send(
                proof=proof,
                offers={name: offer.terms for name, offer in offers.items()},
                lacking=lacking,
                watch=key,
                **handshake.introduce(self._worker),
            )
            # Answers are handled in their order of arrival, even if this one is here already.
            # Completing an offer early would hold a descriptor for each one that it overtakes.
            await link.readable()
            chosen: Link | None = None
            while chosen is None:
                choice = await self._receive(link)
                if choice.optional("probe", list) is not None:
                    await fabric.follow(choice)
                    continue
                name, credit = choice.required("choice", str), handshake.read_credit(choice)
                if name != "tcp" and name not in offers:
                    raise choice.malformed("choice")
                try:
                    if name == "tcp":
                        if not fabric.confirm(choice):
                            self._worker._check_tcp_will_do("the peer chose it")
                        break
                    chosen = offers.pop(name).complete(agreement.segment_size)
                except (UnavailableError, NotSupportedError, OSError) as error:
                    await link.send(declined=str(error))
            endpoint._wireup.chosen = chosen
            await link.send(credit=endpoint._first_credit())
            if chosen is None:
                release_watch.pop_all()
                if not fabric.has_succeeded:
                    endpoint._fallback_reason = quote_reason(choice.optional("reason", str))
                chosen = fabric.take_over(watch)
        link.hang_up()
        if endpoint._job_rank is None:
            self._on_endpoint(endpoint)
        endpoint._establish(chosen, credit)

    def _make_offers(self, stack: contextlib.ExitStack) -> tuple[dict[str, Offer], dict[str, str]]:
        offers, lacking = {}, {}
        if self._worker._fabric is None and self._worker._options.fabric != "off":
            lacking["ofi"] = self._worker._why_no_fabric
        for transport in self._transports:
            try:
                offers[transport.name] = stack.enter_context(contextlib.closing(transport.offer()))
            except (UnavailableError, OSError) as error:
                lacking[transport.name] = str(error)
        return offers, lacking


def _too_slow() -> TimeoutError:
    return TimeoutError(f"the handshake took longer than the limit of {HANDSHAKE_SECONDS:g} s")
