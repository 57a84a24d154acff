"""`run`: a function as one rank on each of a Dask cluster's workers."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Unpack

from distributed import Client
from distributed.protocol import pickle

from aiocomm.collectives.communicator import Communicator
from aiocomm.dask import rank as remote
from aiocomm.datatypes.registration import MADE_BY_SCRIPT
from aiocomm.errors import ConfigError, PeerFailedError, StateError
from aiocomm.keywords import WorkerOptions
from aiocomm.launch.failures import Failure

_GRACE_SECONDS = 2.0
# Each poll holds one of the 512 connections that a client and a scheduler allow.
_MOST_POLLS = 128


def run(
    client: Any,
    fn: Callable[..., Awaitable[Any]],
    *args: Any,
    workers: Iterable[str] | None = None,
    keep_going: bool = False,
    **options: Unpack[WorkerOptions],
) -> Any:
    """Run `await fn(comm, *args)` as one rank on each of a Dask cluster's workers.

    Each rank has a thread and a loop of its own, so it may compute without stopping its worker's
    heartbeats. The cluster may use any of Dask's protocols.

    Args:
        client: A `distributed.Client`. If it is asynchronous, await the result of this call.
        fn: An async function that takes a `Communicator` first. If it has a parameter named
            `dask_worker`, that gets the Dask worker.
        *args: Further arguments for `fn`, the same on every rank.
        workers: The workers' addresses in rank order. The default is all of them, sorted.
        keep_going: Whether the other ranks run on after one has failed. Its error then stands in
            the list in place of a result, and is raised only if no rank returned a result.
        **options: The options of each rank's `Communicator`. The job makes its own secret, and
            uses the cluster's certificates.

    Returns:
        A list of what `fn` returned, by rank. With an asynchronous client, a coroutine that gives
        that list.

    Raises:
        RemoteError: `fn` raised on a rank. The other ranks are cancelled.
        PeerFailedError: A worker was lost. The other ranks are cancelled.
        TypeError: An argument has the wrong type, or `fn` or `args` cannot be pickled.
        ConfigError: An option is bad, or `workers` is empty, repeats an address or has an unknown
            one.
        StateError: The client is closed, or the cluster has no workers.

    Cancellation:
        Cancelling, or Ctrl-C, cancels the ranks. They are also cancelled once the client has been
        gone for five minutes.
    """
    if not isinstance(client, Client):
        raise TypeError(f"run takes a distributed.Client first, not a {type(client).__name__}")
    if not callable(fn):
        raise TypeError(f"fn must be an async function, not a {type(fn).__name__}")
    if not isinstance(keep_going, bool):
        raise TypeError(f"keep_going must be True or False, not {keep_going!r}")
    Communicator(0, 1, **options)  # This checks the options before any rank starts.
    if client.status == "closed":
        raise StateError("the Dask client is closed")
    wanted = None if workers is None else _addresses(workers)
    try:
        call = pickle.dumps((fn, args, *MADE_BY_SCRIPT.items()))
    except Exception as error:
        raise TypeError(
            f"Dask cannot pickle the function, its arguments or a global that it uses: {error}; "
            "make that object inside the function"
        ) from error

    async def run_job() -> list[Any]:
        return await _Job(client, await _choose(client, wanted), keep_going).run(call, {**options})

    if client.asynchronous:
        return run_job()
    # Client.sync would leave the job running after Ctrl-C.
    running = asyncio.run_coroutine_threadsafe(run_job(), client.loop.asyncio_loop)
    try:
        return running.result()
    finally:
        running.cancel()


def _addresses(workers: Any) -> list[str]:
    is_one = isinstance(workers, str) or not isinstance(workers, Iterable)
    addresses = [workers] if is_one else list(workers)
    if not all(isinstance(address, str) for address in addresses):
        raise TypeError(f"workers must be addresses from client.nthreads(), not {workers!r}")
    return addresses


async def _choose(client: Any, wanted: list[str] | None) -> list[str]:
    present = sorted(await client.nthreads())
    chosen = present if wanted is None else wanted
    if not present:
        raise StateError("the Dask cluster has no workers; call client.wait_for_workers(n) first")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ConfigError(f"workers must name one worker or more, each once; not {chosen}")
    if unknown := sorted(set(chosen).difference(present)):
        raise ConfigError(
            f"the Dask cluster has no worker at {unknown[0]}; client.nthreads() has the addresses"
        )
    return chosen


class _Job:
    def __init__(self, client: Any, workers: list[str], keep_going: bool) -> None:
        self._client = client
        self._workers = workers
        self._keep_going = keep_going
        self._id = secrets.token_hex(8)
        self._polls = asyncio.Semaphore(_MOST_POLLS)
        self._under_way = set(range(len(workers)))
        self._results: dict[int, Any] = {}
        self._failures: dict[int, Failure] = {}
        """They are in the order of their reports, since the hosts' clocks cannot be compared."""

    async def run(self, call: bytes, options: dict[str, Any]) -> list[Any]:
        # Starting is shielded, because a rank that started after it was told to stop would run on.
        starting = asyncio.create_task(self._start(call, options))
        collectors: list[asyncio.Task[None]] = []
        try:
            await asyncio.shield(starting)
            collectors = [asyncio.create_task(self._collect(rank)) for rank in self._under_way]
            await self._supervise(collectors)
        finally:
            await _give_grace([starting])
            await self._stop(unless_connected=False)
            # The failure that caused the others may not have been reported yet.
            await _give_grace(collectors)
        if self._failures and self._under_way:
            await self._note_departed_workers()
        if self._failures and not (self._keep_going and self._results):
            raise min(self._failures.values(), key=lambda failure: failure.is_secondary).error
        return [
            self._results[rank] if rank in self._results else self._failures[rank].error
            for rank in range(len(self._workers))
        ]

    async def _start(self, call: bytes, options: dict[str, Any]) -> None:
        [server] = await self._ask([0], remote.open_meeting, options)
        await self._ask(sorted(self._under_way), remote.start, self._workers, server, call, options)

    async def _supervise(self, collectors: list[asyncio.Task[None]]) -> None:
        for collector in asyncio.as_completed(collectors):
            await collector
            if self._failures:
                break
        if self._keep_going:
            # Ranks at the rendezvous would wait out their timeout for the one that failed.
            await self._stop(unless_connected=True)
            await asyncio.gather(*collectors)

    async def _collect(self, rank: int) -> None:
        outcome = None
        try:
            while outcome is None:
                async with self._polls:
                    [outcome] = await self._ask([rank], remote.collect)
        except PeerFailedError as error:
            self._failures[rank] = Failure(error, False, 0)
            return
        self._under_way.discard(rank)
        if outcome.result is not None:
            self._results[rank] = pickle.loads(outcome.result)
        elif outcome.raised is not None:
            self._failures[rank] = outcome.raised.as_failure(rank)
        else:
            reason = "the worker is closing" if outcome.is_closing else "it was stopped"
            self._failures[rank] = Failure(self._lost(rank, reason), not outcome.is_closing, 0)

    async def _note_departed_workers(self) -> None:
        """Ask the scheduler who has left. Asking such a worker would last until Dask's timeout."""
        present = await self._client.nthreads()
        for rank in self._under_way:
            if self._workers[rank] not in present:
                self._failures[rank] = Failure(self._lost(rank, "it left the cluster"), False, 0)

    async def _stop(self, unless_connected: bool) -> None:
        async def tell() -> None:
            with contextlib.suppress(OSError):  # A rank that is not reached stops by itself later.
                await self._ask(sorted(self._under_way), remote.stop, unless_connected)

        if self._under_way:
            await _give_grace([asyncio.create_task(tell())])

    async def _ask(self, ranks: list[int], function: Callable[..., Any], *args: Any) -> list[Any]:
        addresses = [self._workers[rank] for rank in ranks]
        answers = await self._client.run(
            function, self._id, *args, workers=addresses, on_error="return"
        )
        for rank, address in zip(ranks, addresses, strict=True):
            if isinstance(answer := answers[address], OSError):
                self._under_way.discard(rank)
                raise self._lost(rank, answer) from answer
            if isinstance(answer, BaseException):
                raise answer
        return [answers[address] for address in addresses]

    def _lost(self, rank: int, reason: object) -> PeerFailedError:
        where = f"the Dask worker at {self._workers[rank]}"
        return PeerFailedError(f"rank {rank} was lost, on {where}: {reason}", rank)


async def _give_grace(tasks: list[asyncio.Task[None]]) -> None:
    """Wait a little for `tasks`, then cancel them."""
    try:
        if tasks:
            await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
    finally:
        for task in tasks:
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
