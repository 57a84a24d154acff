"""The part of the handshake that finds out whether a fabric joins the two workers.

They trade addresses and probes in rounds, each of which is a round trip over TCP. So the time that
a peer spends with its loop blocked is not held against the fabric.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging

from aiocomm._fast import Link
from aiocomm._text import quote_reason
from aiocomm.core import handshake
from aiocomm.core.connection import Connection
from aiocomm.core.handshake import Agreement, Fields
from aiocomm.transports import UnavailableError, tcp
from aiocomm.transports.fabric.port import OfiLink, Port
from aiocomm.transports.wireup import HandshakeLink

log = logging.getLogger("aiocomm.fabric")

_COMPANION_SEGMENT = 64 << 10  # It holds any packet.
_PAUSES = [0.0] * 4 + [0.001] * 16 + [0.005] * 16 + [0.05] * 58
_PROBING_SECONDS = round(sum(_PAUSES))


class FabricTrial(contextlib.AbstractContextManager["FabricTrial"]):
    """One side's attempt. Leaving its block destroys the link, unless that has been taken."""

    def __init__(self, endpoint: Connection, link: HandshakeLink, agreement: Agreement) -> None:
        self._endpoint = endpoint
        self._handshake = link
        self._agreement = agreement
        self._link: OfiLink | None = None
        self.has_succeeded = False

    def __exit__(self, *error: object) -> None:
        if self._link is not None:
            self._link.destroy()

    async def lead(self, introduction: Fields) -> None:
        """Run the rounds on the dialling side, or raise `UnavailableError`."""
        provider = self._own_port().provider
        if (theirs := introduction.optional("fabric", str)) != provider:
            lacking = introduction.required("lacking", dict).get("ofi") or "off"
            why = lacking if theirs is None else f"it uses {theirs}"
            raise UnavailableError(f"the peer: {quote_reason(why)}")
        for pause in _PAUSES:
            if pause:
                await asyncio.sleep(pause)
            await self._handshake.send(probe=self._own_link().describe())
            answer = await handshake.receive(self._handshake)
            if (declined := answer.optional("declined", str)) is not None:
                raise UnavailableError(f"the peer: {quote_reason(declined)}")
            if self._probe(answer, speaks_first=True) and answer.required("heard", bool):
                self.has_succeeded = True
                return
        raise UnavailableError(f"no packet got through {provider} within {_PROBING_SECONDS} s")

    async def follow(self, request: Fields) -> None:
        """Answer one round on the listening side."""
        try:
            self.has_succeeded = self._probe(request, speaks_first=False)
            answer = {"probe": self._own_link().describe(), "heard": self.has_succeeded}
        except UnavailableError as error:
            self.has_succeeded, answer = False, {"declined": str(error)}
        await self._handshake.send(**answer)

    def confirm(self, choice: Fields) -> bool:
        """Return whether the dialling side, which has the last word, has chosen the fabric."""
        if choice.optional("fabric", bool) and not self.has_succeeded:
            raise choice.malformed("fabric")
        self.has_succeeded = bool(choice.optional("fabric", bool))
        return self.has_succeeded

    def take_over(self, watch: tcp.Watch) -> Link:
        """Make the link that keeps the handshake's connection: the fabric's, or else TCP's."""
        endpoint, segment_size = self._endpoint, self._agreement.segment_size
        if not self.has_succeeded:
            return tcp.take_over(self._handshake, segment_size, watch, self._agreement.in_process)

        def on_fallback(reason: str) -> None:
            log.warning("traffic to %s now goes through TCP: %s", endpoint._peer_name, reason)
            endpoint._fallback_reason = f"ofi: {reason}"

        link, self._link = self._link, None
        assert link is not None
        link.accompany_with(
            tcp.take_over(self._handshake, _COMPANION_SEGMENT, watch, self._agreement.in_process)
        )
        link.on_fallback = on_fallback
        return link

    def _own_port(self) -> Port:
        worker = self._endpoint._worker
        if worker._fabric is None:
            raise UnavailableError(worker._why_no_fabric)
        return worker._fabric

    def _own_link(self) -> OfiLink:
        port = self._own_port()
        if self._link is None:
            local_host = self._handshake.socket.getsockname()[0].removeprefix("::ffff:")
            try:
                self._link = port.new_link(
                    local_host, self._agreement.segment_size, self._agreement.in_process
                )
            except OSError as error:
                raise UnavailableError(str(error)) from None
        return self._link

    def _probe(self, fields: Fields, speaks_first: bool) -> bool:
        link = self._own_link()
        link.meet(fields.required("probe", list))
        return link.probe(speaks_first)
