"""`Pool`: processes of its own, for a program that has an event loop."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack, overload

from aiocomm._fast import Engine, Request, critical, place_of_upload
from aiocomm.config import Options
from aiocomm.core.handler_tasks import HandlerTasks
from aiocomm.errors import StateError
from aiocomm.keywords import WorkerOptions
from aiocomm.launch.job import KILL_AFTER_SECONDS
from aiocomm.pools import sizing
from aiocomm.pools.awaited import PromisedCall, StreamedCall
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.gathering import gather_in_order
from aiocomm.pools.mapping import OrderedMap
from aiocomm.pools.readers import Reader
from aiocomm.pools.supervisor import Supervisor
from aiocomm.pools.values.forms import CallParts

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Target = Callable[..., Any] | str

MOST_CONCURRENCY = 100_000


class Pool:
    """Runs calls in processes of its own, and replaces a process that dies.

    The constructor starts nothing. `async with` starts the processes and closes the pool
    afterwards, or kills them if an exception is passing.

    A *target* is a callable, or the name of a method of what `setup` returned in that process.
    It may be a lambda, or come from a script or a notebook. Arguments are copied at the call.

    ```python
    async with aiocomm.Pool(2) as pool:
        assert await pool.call(pow, 2, 10) == 1024
        assert [n async for n in pool.map(lambda x: x * x, range(4))] == [0, 1, 4, 9]
    ```

    Args:
        size: The number of processes. The default is one for each core that this process may use,
            within its affinity and its control group's quota.
        setup: A function, plain or async, that each process calls once before its first call.
        args: The arguments of `setup`.
        concurrency: How many calls and streams a process may have under way. They share its event
            loop, so only async functions and generators overlap.
        **options: The options of the `Worker` on both sides.

    Raises:
        ConfigError: An option is bad, or `size` or `concurrency` is out of range.
        TypeError: `setup` is not callable, or `args` is no sequence.
    """

    def __init__(
        self,
        size: int | None = None,
        setup: Callable[..., object] | None = None,
        *,
        args: Sequence[Any] = (),
        concurrency: int = 1,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._size = sizing.read_size("size", size)
        self._concurrency = sizing.read_count("concurrency", concurrency, MOST_CONCURRENCY)
        if setup is not None and not callable(setup):
            raise TypeError(f"setup must be callable, not a {type(setup).__name__}")
        if isinstance(args, str | bytes) or not isinstance(args, Sequence):
            raise TypeError(f"args must be a tuple, such as ({type(args).__name__},)")
        if args and setup is None:
            raise TypeError("args are the arguments of setup, which was not given")
        Options.load(options)
        self._setup, self._args, self._options = setup, args, options
        self._supervisor: Supervisor | None = None
        self._running: Supervisor | None = None  # from the end of `start` until it closes
        self._map_tasks = HandlerTasks()
        self._is_closed = False

    def __repr__(self) -> str:
        return f"<Pool of {self._size}{', closed' * self._is_closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be sent to another process")

    @property
    def pids(self) -> list[int]:
        """The ids of the processes, in the order of `broadcast`. A replacement takes its place."""
        slots = self._supervisor.slots.values() if self._supervisor else ()
        return [s.process.pid for s in slots if s.process and not s.process.returncode.done()]

    async def start(self) -> None:
        """Start the processes, and wait until each has run `setup`. `async with` does this too.

        Raises:
            Exception: Whatever `setup` raised, with its traceback as the cause.
            PeerFailedError: A process died five times before it was ready.
            StateError: The pool has been started before. Or this is a pool's process, and is
                importing the module that called this.

        Cancellation:
            The processes are killed, and the pool is closed.
        """
        if self._supervisor is not None or self._is_closed:
            raise StateError("a pool can be started only once; make a new one")
        limits = sizing.thread_limits(self._size)
        supervisor = self._supervisor = Supervisor(
            self._size, self._setup, self._args, self._concurrency, self._options, limits
        )
        try:
            await supervisor.start()
        except BaseException:
            self._is_closed = True
            await supervisor.abort()
            raise
        if not self._is_closed:
            self._running = supervisor

    async def close(self) -> None:
        """Take no new calls, let those under way finish, and end the processes.

        Calls have `close_timeout` to finish, and then raise `EndpointClosedError`. Streams raise
        it at once. A process that is still in a call a second later is killed. Closing twice is
        harmless.

        Raises:
            StateError: The pool's loop is running on another thread, or in the parent process.

        Cancellation:
            The processes are killed.
        """
        await self._shut_down(in_order=True)

    async def __aenter__(self) -> Self:
        if self._running is None:
            await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if self._supervisor is None or not self._supervisor.worker._engine.forked:
            await self._shut_down(in_order=kind is None)

    @overload
    def call(
        self, target: Callable[_P, Awaitable[_T]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Request[_T]: ...
    @overload
    def call(
        self, target: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Request[_T]: ...
    @overload
    def call(self, target: str, /, *args: Any, **kwargs: Any) -> Request[Any]: ...
    def call(self, target: _Target, /, *args: Any, **kwargs: Any) -> Request[Any]:
        """Run `target(*args, **kwargs)` in a process that is free.

        Args:
            target: A function, plain or async, or the name of a method.
            *args: Anything that can be pickled. One argument may be an async iterable.
            **kwargs: The same.

        Returns:
            A request, which has started already, and gives the result.

        Raises:
            Exception: At the await, whatever the target raised, with its traceback as the cause.
            PeerFailedError: At the await, if the process died while it ran the call. At once, if
                the pool has given up on all its processes.
            TypeError: `target` is neither of those, or something cannot be pickled.
            StateError: The pool is not running.

        Cancellation:
            A call that has not started never runs. An async function is cancelled. A plain one
            runs to its end, and its process gets no other call meanwhile.
        """
        supervisor = self._running or self._refuse()
        engine = supervisor.worker._engine
        if not engine.is_on_thread():
            return engine.call_on_thread(self.call, (target, *args), kwargs)
        call = PromisedCall(self._pack(supervisor, target, args, kwargs), engine)
        request = call.promise.make_request()
        self._submit(call)
        return request

    @overload
    def stream(
        self,
        target: Callable[_P, Iterator[_T] | AsyncIterable[_T]],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Reader[_T]: ...
    @overload
    def stream(self, target: _Target, /, *args: Any, **kwargs: Any) -> Reader[Any]: ...
    def stream(self, target: _Target, /, *args: Any, **kwargs: Any) -> Reader[Any]:
        """Run a generator in a process that is free, and read its items.

        It counts against that process's `concurrency` until the generator has been closed. A slow
        reader pauses the generator.

        Args:
            target: A generator function, plain or async, or the name of such a method.
            *args: Anything that can be pickled. One argument may be an async iterable.
            **kwargs: The same.

        Returns:
            An async iterator and context manager. After the items it raises what `call` would.

        Raises:
            TypeError: `target` is neither of those, or something cannot be pickled.
            StateError: The pool is not running, or belongs to another loop.

        Cancellation:
            A cancelled `anext` loses no item. Closing or dropping this closes the generator.
        """
        supervisor = self._on_loop()
        call = StreamedCall(self._pack(supervisor, target, args, kwargs))
        reader: Reader[Any] = Reader(supervisor.worker._engine, call)
        self._submit(call)
        return reader

    def broadcast(self, target: _Target, /, *args: Any, **kwargs: Any) -> Request[list[Any]]:
        """Run `target(*args, **kwargs)` once in every process, ahead of the calls that are waiting.

        If a process is being replaced, its replacement runs it. A later replacement does not.

        Args:
            target: A function, plain or async, or the name of a method.
            *args: Anything that can be pickled.
            **kwargs: The same.

        Returns:
            A request, which has started already, and gives the results in the order of `pids`.

        Raises:
            Exception: At the await, the first error of those that `call` lists, once all the
                processes have finished.
            TypeError: `target` is neither of those, or something cannot be pickled.
            StateError: The pool is not running.

        Cancellation:
            Each process's call is cancelled.
        """
        supervisor = self._running or self._refuse()
        engine = supervisor.worker._engine
        if not engine.is_on_thread():
            return engine.call_on_thread(self.broadcast, (target, *args), kwargs)
        if place_of_upload(args, kwargs) is not None:
            raise TypeError("an async iterable can be read only once, so it cannot be broadcast")
        return self._submit_to_all(supervisor, self._pack(supervisor, target, args, kwargs))

    @overload
    def map(
        self, target: Callable[[Any], Awaitable[_T]], iterable: Iterable[Any] | AsyncIterable[Any]
    ) -> Reader[_T]: ...
    @overload
    def map(
        self, target: Callable[[Any], _T], iterable: Iterable[Any] | AsyncIterable[Any]
    ) -> Reader[_T]: ...
    @overload
    def map(self, target: str, iterable: Iterable[Any] | AsyncIterable[Any]) -> Reader[Any]: ...
    def map(self, target: _Target, iterable: Iterable[Any] | AsyncIterable[Any]) -> Reader[Any]:
        """Call `target(item)` for each item, and read the results in the same order.

        It draws two items ahead for each call that the pool can run at once. While the reader is
        waiting, it draws up to 32 for each, or 64 MiB in all.

        Args:
            target: A function, plain or async, or the name of a method.
            iterable: The items. It may be async, and it may be endless.

        Returns:
            An async iterator and context manager. The first error, of a call or of the iterable,
            is raised in its place and ends the map.

        Raises:
            TypeError: `target` is neither of those, or `iterable` is not iterable.
            StateError: The pool is not running, or belongs to another loop.

        Cancellation:
            A cancelled `anext` loses no result. Closing or dropping the iterator cancels its calls.
        """
        supervisor = self._on_loop()
        self._check_target(target)

        def pack(item: object) -> CallParts:
            return self._pack(self._running or self._refuse(), target, (item,), {})

        source = OrderedMap(supervisor.balancer, pack, self._submit, iterable, self._map_tasks)
        return Reader(supervisor.worker._engine, source)

    def _refuse(self) -> Supervisor:
        if self._is_closed:
            raise StateError("the pool is closed; make a new one")
        raise StateError("the pool has not started; use `async with` or `await pool.start()`")

    def _on_loop(self) -> Supervisor:
        supervisor = self._running or self._refuse()
        supervisor.worker._engine.check_loop()
        return supervisor

    def _check_target(self, target: object) -> None:
        if not isinstance(target, str):
            if not callable(target):
                kind = type(target).__name__
                raise TypeError(f"a target is a callable or a method's name, not a {kind}")
        elif self._setup is None:
            raise TypeError(
                f"{target!r} names a method of what setup returns, and there is no setup"
            )

    def _pack(
        self, supervisor: Supervisor, target: _Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallParts:
        if supervisor.make_refusal is not None:
            raise supervisor.make_refusal()
        if not callable(target):
            self._check_target(target)
        upload: tuple[int | str, Any] | None = None
        if isinstance(place := place_of_upload(args, kwargs), int):
            upload, args = (place, args[place]), (*args[:place], None, *args[place + 1 :])
        elif place is not None:
            upload = place, kwargs.pop(place)
        function = target if callable(target) else None
        packed = supervisor.catalog.pack_call(function, args, kwargs, supervisor.balancer.is_idle)
        return str(target) if function is None else packed[0], packed[1], packed[2], upload

    def _submit(self, call: PendingCall) -> None:
        assert self._supervisor is not None
        self._supervisor.balancer.submit(call)

    @critical
    def _submit_to_all(self, supervisor: Supervisor, parts: CallParts) -> Request[list[Any]]:
        engine: Engine = supervisor.worker._engine
        requests = []
        for index in supervisor.slots:
            call = PromisedCall(parts, engine)
            call.slot = index
            requests.append(call.promise.make_request())
            self._submit(call)
        return gather_in_order(engine, requests)

    async def _shut_down(self, in_order: bool) -> None:
        supervisor = self._supervisor
        if supervisor is None or supervisor.worker._abort_if_loop_has_ended():
            self._is_closed, self._running = True, None
            return
        if supervisor.worker._engine.loop is not None:
            supervisor.worker._engine.check_loop()
        self._is_closed, self._running = True, None
        self._map_tasks.cancel()
        try:
            if in_order:
                supervisor.fail_streams()
                await supervisor.drain(supervisor.worker.get_option("close_timeout"))
                await supervisor.close()
        finally:
            await supervisor.abort()
        await self._map_tasks.wait(KILL_AFTER_SECONDS)
