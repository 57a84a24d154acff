"""How a process that `aiocomm run` has started in a failed rank's place finds the job.

It asks the launcher's rendezvous server, which knows where the process of each place listens. A
replacement that finds nobody there is *stranded*, and says so. Once every place is stranded, the
job has no rank left, and they found it anew. If some have ended instead, the job is over.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from aiocomm.collectives.rendezvous.records import read_record

_HOLD_SECONDS = 0.1


class Vacancies:
    """The launcher's thread uses the two sets, and the server's thread all the rest."""

    def __init__(self) -> None:
        self.ended: set[int] = set()
        """The places whose process has exited, and will not be replaced."""
        self.turned_away: set[int] = set()
        """The places whose replacement came when the job was over."""
        self._key: bytes | None = None
        self._addresses: dict[int, str] = {}
        self._stranded: dict[int, asyncio.Future[str]] = {}

    def on_founding(self, records: Mapping[int, Any]) -> None:
        read = {rank: read_record(record) for rank, record in records.items()}
        self._key = read[0].key
        self._addresses = {rank: record.address for rank, record in read.items()}

    async def answer(self, place: int, size: int, address: str, is_stranded: bool) -> list[object]:
        """Return `["join", key, addresses]`, `["found"]` or `["over"]`."""
        # This comes before it knocks, so that a rank of the job is never unknown here.
        self._addresses[place] = address
        if self._key is not None and is_stranded:
            with contextlib.suppress(TimeoutError):
                return [await asyncio.wait_for(self._hold(place, size), _HOLD_SECONDS)]
        if self._key is None:
            return ["found"]
        return ["join", self._key, [at for other, at in self._addresses.items() if other != place]]

    async def _hold(self, place: int, size: int) -> str:
        held: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._stranded[place] = held
        try:
            if len(self.ended.union(self._stranded)) == size:
                if self.ended:
                    self.turned_away.update(self._stranded)
                else:
                    self._key = None
                for each in self._stranded.values():
                    if not each.done():
                        each.set_result("over" if self.ended else "found")
            return await held
        finally:
            if self._stranded.get(place) is held:
                del self._stranded[place]
