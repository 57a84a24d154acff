"""One rank's NCCL communicator. Its calls can block on peers, so they have a thread."""

from __future__ import annotations

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import cupy
from cupy.cuda import runtime

from aiocomm.cuda.array import DeviceArray, Mark
from aiocomm.cuda.devices import selected
from aiocomm.cuda.reservations import Reservation
from aiocomm.errors import AbortedError

_T = TypeVar("_T")

# The positions are the values of ncclDataType_t and ncclRedOp_t. CuPy lacks the last of each.
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16"),
)
OPS = ("sum", "prod", "max", "min", "avg")
_BYTES = TYPES.index("uint8")
_LONGEST_PAUSE_SECONDS = 0.001


def _library() -> Any:
    from cupy.cuda import nccl  # This import loads NCCL.

    return nccl


def is_available() -> bool:
    try:
        return bool(_library().available and runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def bus_id(device: int) -> str:
    return str(cupy.cuda.Device(device).pci_bus_id)


class Job(NamedTuple):
    """A collective, whose input is ready."""

    name: str
    op: str | None
    root: int
    source: DeviceArray | None
    packed: Any
    """The bytes of `source`, in C order."""
    result_bytes: int


class Nccl:
    """Runs collectives on one device, on a stream of its own.

    NCCL lets only one thread at a time into a communicator, even to abort it. So one thread makes
    every call, and `close` only asks it to stop.
    """

    def __init__(self, device: int, rank: int, size: int) -> None:
        self.device = device
        self._rank = rank
        self._size = size
        self._comm: Any = None
        self._is_closed = self._must_abort = False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # It is a daemon, since a call may never return if a peer has died.
        threading.Thread(target=self._serve, name="aiocomm NCCL", daemon=True).start()

    def make_id(self) -> bytes:
        with selected(self.device):
            return bytes(_library().get_unique_id())

    def connect(self, rendezvous_id: bytes) -> concurrent.futures.Future[None]:
        def connect() -> None:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._comm = _library().NcclCommunicator(self._size, rendezvous_id, self._rank)

        return self._submit(connect)

    def run(self, job: Job, reservation: Reservation) -> concurrent.futures.Future[Any]:
        """Start a collective, which releases `reservation` once it has left the GPU.

        The result is in new memory, so that an abandoned collective cannot write to the user's.
        """

        def run() -> Any:
            try:
                with self._stream:
                    result = cupy.empty(job.result_bytes, "uint8")
                    self._launch_and_wait(job, result)
                return result
            finally:
                reservation.release()

        if self._is_closed:
            reservation.release()
        return self._submit(run)

    def close(self, in_order: bool) -> None:
        """Release the communicator. Unless `in_order`, also abort the collective under way."""
        self._must_abort |= not in_order
        if not self._is_closed:
            self._is_closed = True
            self._calls.put(None)

    def _submit(self, function: Callable[[], _T]) -> concurrent.futures.Future[_T]:
        if self._is_closed:
            raise AbortedError("NCCL's communicator has been closed")
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                with selected(self.device):
                    future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._calls.put(call)
        return future

    # The rest runs on the thread.

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # It holds the arrays.
        self._end()

    def _end(self) -> None:
        comm, self._comm = self._comm, None
        if comm is not None:
            comm.abort() if self._must_abort else comm.destroy()

    def _launch_and_wait(self, job: Job, result: Any) -> None:
        """A collective that has failed may never complete, so this polls for its error too."""
        try:
            self._check()
            self._launch(self._comm, job, job.packed.data.ptr if job.source else 0, result.data.ptr)
            started, done = time.monotonic(), Mark(self.device, self._stream.ptr)
            while not done.has_passed():
                self._check()
                time.sleep(min((time.monotonic() - started) / 8, _LONGEST_PAUSE_SECONDS))
            self._check()
        except Exception:
            self._must_abort = True
            self._end()  # The kernel must have stopped before its memory is freed.
            raise

    def _check(self) -> None:
        if self._must_abort:
            raise AbortedError("NCCL's communicator has been aborted")
        self._comm.check_async_error()

    def _launch(self, comm: Any, job: Job, source: int, result: int) -> None:
        stream, size = self._stream.ptr, job.result_bytes
        if job.op is not None and job.source is not None:
            dtype = job.source.dtype
            how = size // dtype.itemsize, TYPES.index(dtype.name), OPS.index(job.op)
            if job.name == "reduce":
                comm.reduce(source, result, *how, job.root, stream)
            elif job.name == "allreduce":
                comm.allReduce(source, result, *how, stream)
            else:
                comm.reduceScatter(source, result, *how, stream)
        elif job.name == "broadcast":
            comm.broadcast(source or result, result, size, _BYTES, job.root, stream)
        elif job.name == "allgather":
            comm.allGather(source, result, size // self._size, _BYTES, stream)
        else:
            share = size // self._size
            _library().groupStart()
            for peer in range(self._size):
                comm.send(source + peer * share, share, _BYTES, peer, stream)
                comm.recv(result + peer * share, share, _BYTES, peer, stream)
            _library().groupEnd()
