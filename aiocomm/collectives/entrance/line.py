"""The connection between a newcomer and a member at whose door it waits.

It is not an endpoint, so the user's `accept` and receives never see it, and it takes no credit and
no shared memory.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import msgpack

from aiocomm._fast import Engine, Request
from aiocomm.core import handshake
from aiocomm.errors import ProtocolError
from aiocomm.transports.wireup import MAX_HANDSHAKE_BYTES, HandshakeLink

_PIECE_BYTES = MAX_HANDSHAKE_BYTES // 2
_LONGEST_MESSAGE = 1 << 28  # It has room for the address records of the largest job.


class Line:
    """Carries lists. Sending never fails and never waits.

    `on_message` gets each list that arrives, and `on_end` is called if the peer ends the line or
    sends something that cannot be read.
    """

    def __init__(
        self,
        engine: Engine,
        link: HandshakeLink,
        on_message: Callable[[Line, Any], None],
        on_end: Callable[[Line], None],
    ) -> None:
        self.is_open = True
        self._engine = engine
        self._link = link
        self._on_message = on_message
        self._on_end = on_end
        self._unsent: collections.deque[bytes] = collections.deque()
        self._reading: Request[None] | None = None
        self._writing: Request[None] | None = None

    def start(self) -> None:
        self._reading = self._engine.run(self._read(), "line")
        self._reading.release()

    def send(self, *message: object) -> None:
        if self.is_open:
            self._unsent.append(msgpack.packb(message))
            if len(self._unsent) == 1:
                self._writing = self._engine.run(self._write(), "line")
                self._writing.release()

    def close(self) -> None:
        """The loop may be closed already."""
        if self.is_open:
            self.is_open = False
            for task in (self._reading, self._writing):
                if task is not None and self._engine.is_on_thread():
                    task.cancel()
            self._link.destroy()

    async def _write(self) -> None:
        with contextlib.suppress(OSError):  # The reader reports the end.
            while self._unsent:
                data = self._unsent[0]
                for start in range(0, len(data), _PIECE_BYTES):
                    end = start + _PIECE_BYTES
                    await self._link.send(piece=data[start:end], more=end < len(data))
                self._unsent.popleft()

    async def _read(self) -> None:
        with contextlib.suppress(OSError):
            while self.is_open:
                self._on_message(self, await self._receive())
        if self.is_open:
            self._reading = None
            self.close()
            self._on_end(self)

    async def _receive(self) -> Any:
        data = bytearray()
        while len(data) <= _LONGEST_MESSAGE:
            fields = await handshake.receive(self._link)
            data += fields.required("piece", bytes)
            if not fields.required("more", bool):
                with contextlib.suppress(ValueError, msgpack.UnpackException):
                    return msgpack.unpackb(data)
                break
        raise ProtocolError(f"{self._link.peer_name} sent a message that cannot be read")
