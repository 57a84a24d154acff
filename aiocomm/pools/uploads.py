"""An async iterable as an argument of a pool's call: the caller's side, and the target's."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from aiocomm._fast import Stream, critical
from aiocomm.core.caller import caller
from aiocomm.core.worker import Endpoint
from aiocomm.pools import protocol
from aiocomm.pools.balancer import Balancer
from aiocomm.pools.values import mirror
from aiocomm.pools.values.forms import Key, Packed, Revision
from aiocomm.pools.values.results import unpack

_Item = tuple[Packed, Sequence[Revision]]


async def send_upload(
    balancer: Balancer, pack_item: Callable[[object], _Item], number: int
) -> AsyncIterator[_Item]:
    """The handler that a process asks for the items."""
    call = next(
        each.calls[number] for each in balancer.members.values() if each.endpoint is caller()
    )
    assert call.upload is not None
    known: dict[Key, int] = {}
    iterator = aiter(call.upload)
    try:
        async for item in iterator:
            packed, revisions = pack_item(item)
            news = [each for each in revisions if known.get(each.key) != each.version]
            known.update((each.key, each.version) for each in news)
            yield packed, news
    except Exception as error:
        critical(call.fail)(error)
        await asyncio.Event().wait()  # The target must not take this for the end of the items.
    finally:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()


class Upload:
    """What a target gets in the place of the iterable."""

    def __init__(self, endpoint: Endpoint, number: int) -> None:
        self._open = functools.partial(endpoint.stream, protocol.ITEMS_HANDLER, number)
        self._items: Stream[Any] | None = None

    def __aiter__(self) -> Upload:
        return self

    async def __anext__(self) -> Any:
        if self._items is None:
            self._items = self._open()
        packed, revisions = await anext(self._items)
        mirror.receive(revisions, only_newer=True)
        mirror.install()
        return unpack(packed)

    async def aclose(self) -> None:
        if self._items is not None:
            await self._items.aclose()
