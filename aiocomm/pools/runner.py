"""Runs the calls that one process of a pool is sent."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import pickle
import time
import types
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

from aiocomm._fast import Request
from aiocomm._kernels.claims import ClaimTable
from aiocomm._system.cpython.running_loop import enter_task, leave_task, set_running_loop
from aiocomm.core.worker import Endpoint
from aiocomm.pools import protocol
from aiocomm.pools.protocol import RAISED, RETURNED, SETUP, STREAM, STREAMING
from aiocomm.pools.uploads import Upload
from aiocomm.pools.values import mirror
from aiocomm.pools.values.forms import Packed
from aiocomm.pools.values.plain import ATOMS
from aiocomm.pools.values.results import pack, pack_error

_NO_SETUP = object()
_END = object()


class Runner:
    def __init__(self, endpoint: Endpoint, claims: ClaimTable, concurrency: int) -> None:
        self._endpoint = endpoint
        self._claims = claims
        self._concurrency = concurrency
        # While one call's result is being sent, another could change its arrays.
        self._copies = concurrency > 1
        self._loop = asyncio.get_running_loop()
        self._state: Any = _NO_SETUP
        self._load_target = functools.lru_cache(256)(pickle.loads)
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_room = asyncio.Event()
        self._cancellable: dict[int, asyncio.Task[None]] = {}
        self._unread_streams: dict[int, tuple[Any, asyncio.Future[BaseException | None]]] = {}
        endpoint.worker.register(protocol.ITEMS_HANDLER, self._send_items)

    async def run(self) -> None:
        """Serve until the pool closes the endpoint or has gone."""
        cancelling = asyncio.create_task(self._read_cancellations())
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await self._take(await self._endpoint.recv())
        finally:
            for task in (tasks := [cancelling, *self._tasks]):
                task.cancel()
            await asyncio.wait(tasks)

    async def _take(self, message: Any) -> None:
        if type(message) is dict:
            if message["forget"]:
                mirror.forget_objects()
            mirror.receive(message["revisions"])
            self._load_target.cache_clear()
            return
        for call in message:
            while len(self._tasks) >= self._concurrency:
                self._has_room.clear()
                await self._has_room.wait()
            if self._claims.take(call[0]) and (reply := self._start(*call)) is not None:
                await reply

    def _start(
        self,
        number: int,
        mode: int,
        target: bytes | str | None,
        data: bytes,
        buffers: Sequence[Any],
        upload_place: int | str | None,
    ) -> Request[None] | None:
        """Run a call, and return the send of its reply. If it must wait, it gets a task instead."""
        started = time.perf_counter()
        upload = None if upload_place is None else Upload(self._endpoint, number)
        try:
            result = self._off_loop(self._call, target, data, buffers, upload_place, upload)
            if mode == STREAM or (type(result) not in ATOMS and isinstance(result, Awaitable)):
                task = asyncio.create_task(self._finish(number, mode, result, upload, started))
                self._cancellable[number] = task
                self._tasks.add(task)
                task.add_done_callback(self._forget)
                return None
            return self._reply(number, RETURNED, self._pack_result(mode, result), started)
        except BaseException as error:
            return self._reply(number, RAISED, pack_error(error), started)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._has_room.set()

    def _call(
        self,
        target: bytes | str | None,
        data: bytes,
        buffers: Sequence[Any],
        upload_place: int | str | None,
        upload: object,
    ) -> Any:
        mirror.install()
        args, kwargs, function = pickle.loads(data, buffers=buffers)
        if type(target) is bytes:
            function = self._load_target(target)
        elif type(target) is str:
            function = getattr(self._state, target)
        if isinstance(upload_place, int):
            args = *args[:upload_place], upload, *args[upload_place + 1 :]
        elif upload_place is not None:
            kwargs = {**(kwargs or {}), upload_place: upload}
        return function(*args, **kwargs) if kwargs else function(*args)

    def _off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a plain function as if there were no event loop, so that it can run its own."""
        loop = self._loop
        task = asyncio.current_task(loop)
        assert task is not None
        leave_task(loop, task)
        set_running_loop(None)
        try:
            return function(*arguments)
        finally:
            set_running_loop(loop)
            enter_task(loop, task)

    def _pack_result(self, mode: int, result: object) -> Packed:
        if mode == SETUP:
            self._state, result = result, None
        elif type(result) not in ATOMS and _is_generator(result):
            raise TypeError("the target is a generator, so use stream() and not call()")
        return pack(result, self._copies)

    def _reply(self, number: int, status: int, packed: Packed, started: float) -> Request[None]:
        return self._endpoint.send((number, status, *packed, time.perf_counter() - started))

    async def _finish(
        self, number: int, mode: int, result: Any, upload: Upload | None, started: float
    ) -> None:
        with contextlib.suppress(ConnectionError):
            try:
                try:
                    if isinstance(result, Awaitable) and not isinstance(result, AsyncIterable):
                        result = await result
                    if mode == STREAM:
                        await self._offer_items(number, result, started)
                        result = None
                finally:
                    del self._cancellable[number]
                    if upload is not None:
                        await upload.aclose()
                reply = self._reply(number, RETURNED, self._pack_result(mode, result), started)
            except BaseException as error:
                reply = self._reply(number, RAISED, pack_error(error), started)
            await reply

    async def _read_cancellations(self) -> None:
        def cancel(number: int) -> None:
            if number in self._cancellable:
                self._cancellable[number].cancel()

        with contextlib.suppress(ConnectionError):
            while True:
                # Later, since a task that is cancelled before its first step would send no reply.
                self._loop.call_soon(cancel, await self._endpoint.recv(protocol.CANCEL_TAG))

    async def _offer_items(self, number: int, items: Any, started: float) -> None:
        """Wait until the pool has read the items or left, and the generator has been closed."""
        if not isinstance(items, AsyncIterable | Iterator):
            raise TypeError(
                f"the target gave a {type(items).__name__}, and a stream needs a generator; use "
                "call() for a single result"
            )
        iterator = aiter(items) if isinstance(items, AsyncIterable) else items
        ended: asyncio.Future[BaseException | None] = self._loop.create_future()
        self._unread_streams[number] = iterator, ended
        try:
            await self._reply(number, STREAMING, (b"", ()), started)
            await asyncio.wait([ended])
        finally:
            if self._unread_streams.pop(number, None) is not None:
                await self._close(iterator)
            elif not ended.done():  # The pool has closed the stream too, which ends its task.
                await asyncio.wait([ended])
        if (error := ended.result()) is not None:
            raise error

    async def _send_items(self, number: int) -> AsyncIterator[Packed]:
        iterator, ended = self._unread_streams.pop(number)
        failure = None
        try:
            try:
                if isinstance(iterator, AsyncIterator):
                    async for item in iterator:
                        yield pack(item, self._copies)
                else:
                    while (item := self._off_loop(next, iterator, _END)) is not _END:
                        yield pack(item, self._copies)
            finally:
                await self._close(iterator)
        except GeneratorExit:
            pass  # The stream's own end says why.
        except BaseException as error:
            failure = error
        ended.set_result(failure)

    async def _close(self, iterator: Any) -> None:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()
        elif hasattr(iterator, "close"):
            self._off_loop(iterator.close)


def _is_generator(value: object) -> bool:
    return isinstance(value, types.GeneratorType | types.AsyncGeneratorType)
