"""What `run` does on a Dask worker. The client calls these functions through `Client.run`.

Dask pickles functions and classes by name. So the names of this module, of its four functions and
of `Outcome` travel between releases, and must not change.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import math
from typing import Any, NamedTuple

from distributed.comm import get_address_host
from distributed.core import Status
from distributed.protocol import pickle

from aiocomm.collectives.communicator import Communicator
from aiocomm.collectives.rendezvous import server as rendezvous
from aiocomm.collectives.rendezvous.security import new_secret
from aiocomm.core.background import BackgroundLoop
from aiocomm.dask.settings import tls_option
from aiocomm.datatypes.registration import register_as_script_did
from aiocomm.launch.failures import Raised
from aiocomm.tls import TLS

POLL_SECONDS = 10.0
ABANDONED_SECONDS = 300.0
"""A job that its client has not asked about for this long is stopped and forgotten."""


class Outcome(NamedTuple):
    """A pickled result, or what was raised. With neither, the rank was stopped."""

    result: bytes | None = None
    raised: Raised | None = None
    is_closing: bool = False
    """Whether the Dask worker is closing."""


class _Part:
    """One worker's part in one job. It ends with the worker, and when its client has gone."""

    def __init__(self, job: str, dask_worker: Any) -> None:
        self._key = job, dask_worker.id
        self._loop = asyncio.get_running_loop()
        self._expiry = self._loop.call_later(ABANDONED_SECONDS, self.end)
        self._ending = asyncio.Event()
        self.resources = contextlib.AsyncExitStack()
        self.rank: _Rank | None = None
        self._keeper = asyncio.create_task(self._keep(dask_worker))
        _parts[self._key] = self

    def renew(self) -> None:
        self._expiry.cancel()
        self._expiry = self._loop.call_later(ABANDONED_SECONDS, self.end)

    def end(self) -> asyncio.Task[None]:
        self._ending.set()
        return self._keeper

    async def _keep(self, dask_worker: Any) -> None:
        ends = [asyncio.create_task(end) for end in (self._ending.wait(), dask_worker.finished())]
        async with self.resources:
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                del _parts[self._key]
                self._expiry.cancel()
                for end in ends:
                    end.cancel()
                if self.rank is not None:
                    self.rank.stop()


_parts: dict[tuple[str, str], _Part] = {}


class _Rank:
    """Runs the user's function on a background loop, so that it cannot stop Dask's heartbeats."""

    def __init__(self, comm: Communicator, call: bytes, dask_worker: Any) -> None:
        self._comm = comm
        self._call = call
        self._dask_worker = dask_worker
        self._outcome: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        self.outcome = asyncio.wrap_future(self._outcome)
        self._background = BackgroundLoop(self._run, f"aiocomm rank {comm.rank}")
        self._background.outcome.add_done_callback(self._on_end)
        self._background.start()

    @property
    def has_connected(self) -> bool:
        return self._comm._group is not None

    def stop(self) -> None:
        self._background.cancel()

    def _on_end(self, ended: concurrent.futures.Future[Any]) -> None:
        if (failure := ended.exception()) is not None:
            return self._report(failure)
        try:
            self._outcome.set_result(Outcome(pickle.dumps(ended.result())))
        except BaseException as error:
            self._report(error)

    async def _run(self) -> Any:
        fn, args, *registered = pickle.loads(self._call)
        register_as_script_did(dict(registered))
        wants_worker = "dask_worker" in inspect.signature(fn).parameters
        extras = {"dask_worker": self._dask_worker} if wants_worker else {}
        async with self._comm as comm:
            try:
                result = fn(comm, *args, **extras)
                return await result if inspect.isawaitable(result) else result
            except BaseException as error:
                # Report it before the other ranks notice, and report failures of their own.
                self._report(error)
                raise

    def _report(self, error: BaseException) -> None:
        if self._outcome.done():
            return
        if self._background.was_cancelled and isinstance(error, asyncio.CancelledError):
            return self._outcome.set_result(Outcome())
        self._outcome.set_result(Outcome(raised=Raised.describe(error)))


def _tls(dask_worker: Any, options: dict[str, Any]) -> TLS | None:
    security = dask_worker.security
    return tls_option(
        security.get_connection_args("worker"), security.get_listen_args("worker"), options
    )


async def open_meeting(job: str, options: dict[str, Any], dask_worker: Any) -> str:
    """Start a rendezvous server that ends with this worker's part in the job.

    Returns its address, in the form that `unique_id()` gives.
    """
    tls = _tls(dask_worker, options)
    secret = new_secret(tls)
    host = get_address_host(dask_worker.listener.contact_address)
    worker = rendezvous.new_worker(secret, tls, advertise=None)
    part = _Part(job, dask_worker)
    part.resources.push_async_callback(worker._shut_down, in_order=False)
    address = await worker.listen(host)
    hosting = asyncio.create_task(rendezvous.serve(worker, just_one=True, linger=math.inf))
    part.resources.push_async_callback(asyncio.wait, [hosting])
    part.resources.callback(hosting.cancel)
    return f"{secret}@{address.authority}"


def start(
    job: str,
    workers: list[str],
    server: str,
    call: bytes,
    options: dict[str, Any],
    dask_worker: Any,
) -> None:
    """Start this worker's rank. `server` is the address of the rendezvous server."""
    rank = workers.index(dask_worker.contact_address)
    options = options | {"tls": _tls(dask_worker, options)}
    comm = Communicator(rank, len(workers), server, **options)
    part = _parts.get((job, dask_worker.id)) or _Part(job, dask_worker)
    part.rank = _Rank(comm, call, dask_worker)


async def collect(job: str, dask_worker: Any) -> Outcome | None:
    """Return the rank's outcome, or None if it is still running after a while."""
    part = _parts.get((job, dask_worker.id))
    outcome = Outcome()
    if part is not None and part.rank is not None:
        part.renew()
        await asyncio.wait([part.rank.outcome], timeout=POLL_SECONDS)
        if not part.rank.outcome.done():
            return None
        await asyncio.wait([part.end()])
        outcome = part.rank.outcome.result()
    return outcome._replace(is_closing=dask_worker.status in (Status.closing, Status.closed))


def stop(job: str, unless_connected: bool, dask_worker: Any) -> None:
    """Stop this worker's rank. `unless_connected` spares one that is past the rendezvous."""
    part = _parts.get((job, dask_worker.id))
    if part is not None and not (
        unless_connected and part.rank is not None and part.rank.has_connected
    ):
        part.end()
