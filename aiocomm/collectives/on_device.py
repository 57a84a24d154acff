"""Collectives with arrays in GPU memory: through NCCL if possible, or through host memory.

A call may go to NCCL only if every rank can tell from its own arguments that it is on device
memory. Such a call has a signature of its own, and during the check of signatures the ranks vote on
whether NCCL can serve it. Any other call is the ordinary collective, on copies in host memory.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiocomm import current_streams
from aiocomm._fast import (
    MAX_DEPTH,
    Arithmetic,
    CommunicatorBase,
    ExchangePlan,
    Request,
    new_staging,
)
from aiocomm._system.linux.machine import boot_id
from aiocomm.arrays import is_on_device
from aiocomm.collectives import nccl_turns
from aiocomm.collectives.parts import plan_exchange, share
from aiocomm.collectives.signature import sign
from aiocomm.cuda import nccl
from aiocomm.cuda.array import DeviceArray, Mark, view
from aiocomm.cuda.reservations import Reservation
from aiocomm.cuda.staging import Staging, writable_view
from aiocomm.errors import NotSupportedError

log = logging.getLogger("aiocomm.communicator")

WORTH_NCCL_BYTES = 1 << 20
"""With `device_p2p="enabled"`, smaller arrays are staged, which avoids NCCL's slow start."""
_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
_SPLIT_BY_ROWS = ("alltoall", "scatter")
_MOVES = ("broadcast", "allgather", "alltoall")


@dataclass
class _Call:
    name: str
    data: Any
    out: Any
    op: str | None
    root: int
    source: DeviceArray | None = None
    target: DeviceArray | None = None
    streams: current_streams.Streams | None = None
    packed: Any = None
    source_is_ready: Mark | None = None


class DeviceCollectives:
    """One communicator's collectives on device arrays, and its NCCL communicator."""

    def __init__(self, comm: CommunicatorBase) -> None:
        self._comm = comm
        self._rank, self._size = comm._group.rank, comm._group.size
        self._mode = comm._engine.options.device_p2p
        self._nccl: nccl.Nccl | None = None
        self._obstacle = None if nccl.is_available() else "NCCL is not installed"

    def close(self, in_order: bool) -> None:
        if self._nccl is not None:
            self._nccl.close(in_order)

    def start(self, name: str, data: Any, out: Any, op: str | None, root: int) -> Request[Any]:
        comm, call = self._comm, _Call(name, data, out, op, root)
        if name in (*_REDUCTIONS, "scan") and not isinstance(op, str):
            raise TypeError(f'op must be a name such as "sum", not {op!r}')
        if name == "broadcast":
            call.data = None if self._rank != root else out if data is None else data
        if name in ("reduce", "gather") and self._rank != root:
            call.out = None
        if name in _SPLIT_BY_ROWS and isinstance(data, Sequence):
            call.data = list(data)
        if comm._group.next_staging is not None:
            raise TypeError(f"cannot find the device arrays in this {type(data).__name__}")
        call.source = view(call.data) if is_on_device(call.data) else None
        signed = None if op is None or call.source is None else self._prepare_reduction(call)
        call.target = writable_view(call.out) if is_on_device(call.out) else None
        is_recognised = call.source if name in _REDUCTIONS else name in _MOVES and call.target
        if not is_recognised or self._mode == "disabled":
            return self._start_staged(call)
        if op is None:
            plan_exchange(comm, name, _stand_in(call.data), root)
        call.streams = current_streams.current()
        if call.source is not None:
            call.packed, call.source_is_ready = call.source.packed(), call.source.mark()
        signature = sign(name, comm._engine.options.reproducible, root, signed, on_device=True)
        return comm._group.start(self._run(call, signature), name)

    def _prepare_reduction(self, call: _Call) -> Arithmetic:
        """Check a reduction's arguments, and give it an `out` on the device if it needs one."""
        assert call.source is not None and call.op is not None
        arithmetic = Arithmetic(_stand_in(call.source), call.op)
        like = arithmetic.array
        if call.name == "reduce_scatter":
            if like.ndim == 0:
                arithmetic.aim_at_part(None, self._rank, self._size)  # This says what is wrong.
            like = np.array_split(like, self._size)[self._rank]
        if call.name == "reduce" and self._rank != call.root:
            return arithmetic
        if call.out is None:
            call.out = call.source.empty(like.shape)
        else:
            arithmetic.check_out(_stand_in(call.out), like)
        return arithmetic

    def _start_staged(self, call: _Call) -> Request[Any]:
        comm, staging = self._comm, new_staging(self._comm._engine.options)
        data, out = staging.source(call.source or call.data), staging.target(call.out, call.target)
        if call.name in _SPLIT_BY_ROWS and call.source is not None and data.ndim == 1:
            # Indexing would copy each element now, before the device has filled it.
            data = [data[index, ...] for index in range(len(data))]
        if call.out is None and call.name == "broadcast":
            staging.answer_with(data, call.data)
        keywords: dict[str, Any] = {} if call.op is None else {"op": call.op}
        if call.name in ("reduce", "broadcast", "gather", "scatter"):
            keywords["root"] = call.root
        comm._group.next_staging = staging
        try:
            request: Request[Any] = getattr(comm, call.name)(data, out=out, **keywords)
        finally:
            comm._group.next_staging = None
        return request

    async def _run(self, call: _Call, signature: bytes) -> Any:
        # Waiting for its input, with the GPU reserved, a call would hold other communicators up.
        if call.source_is_ready is not None and not call.source_is_ready.has_passed():
            await asyncio.wrap_future(call.source_is_ready.passed(call.packed, call.source))
        array = call.source or call.target
        assert array is not None
        reservation = Reservation(array.device)
        try:
            obstacle = (
                await self._vote(call, array, signature)
                or await nccl_turns.reserve(self._comm, signature, reservation)
                or await self._connect(array, signature)
            )
        except BaseException:
            reservation.release()
            raise
        if obstacle is None:
            return await self._run_on_nccl(call, reservation)
        reservation.release()
        if self._mode == "required":
            raise NotSupportedError(f'device_p2p is "required", and {obstacle}')
        log.debug("staging a %s through host memory: %s", call.name, obstacle)
        return await self._run_staged(call)

    async def _vote(self, call: _Call, array: DeviceArray, signature: bytes) -> str | None:
        """Return why NCCL cannot serve this call, or None. All ranks get the same answer."""
        gpu = [boot_id(), nccl.bus_id(array.device)]
        outline = call.target and not call.op and [call.target.nbytes, call.target.dtype.str]
        own = json.dumps([self._objection(call, array), gpu, outline]).encode()
        votes = list(map(json.loads, await share(self._comm, signature, own)))
        for rank, (objection, _, their_outline) in enumerate(votes):
            if objection:
                return f"on rank {rank}, {objection}"
            if (their_outline or None) != (votes[0][2] or None):
                return "the ranks' arrays differ in size or dtype"
        shares_a_gpu = len({tuple(gpu) for _, gpu, _ in votes}) < len(votes)
        return "two ranks share a GPU" if shares_a_gpu else None

    def _objection(self, call: _Call, array: DeviceArray) -> str | None:
        source, target, size = call.source, call.target, self._size
        devices = {each.device for each in (source, target, self._nccl) if each is not None}
        if self._obstacle is not None:
            return self._obstacle
        if (source is None and call.data is not None) or (target is None and call.out is not None):
            return "an argument is not a device array"
        if len(devices) > 1:
            return "the communicator has been used with more than one GPU"
        if array.nbytes < (WORTH_NCCL_BYTES if self._mode == "enabled" else 1):
            return "the data is small"
        if call.op is not None:
            reduction = Arithmetic(_stand_in(array), call.op).reduction
            if self._comm._engine.options.reproducible:
                return "reproducible is set"
            if array.dtype.name not in nccl.TYPES or reduction.op not in nccl.OPS:
                return f"NCCL has no {reduction.op} of {array.dtype}"
            call.op = reduction.op
            is_even = call.name != "reduce_scatter" or array.shape[0] % size == 0
        else:
            assert target is not None
            parts = size if call.name == "allgather" else 1
            is_even = (array.dtype, array.nbytes * parts) == (target.dtype, target.nbytes)
        return None if is_even and array.dtype.isnative else "the data does not divide evenly"

    async def _connect(self, array: DeviceArray, signature: bytes) -> str | None:
        """Start NCCL if this is its first use. Return why that failed, or None."""
        if self._nccl is not None:
            return None
        self._nccl = nccl.Nccl(array.device, self._rank, self._size)
        if failure := await nccl_turns.connect(self._comm, signature, self._nccl):
            self._obstacle = f"NCCL did not start: {failure}"
            log.warning("%s", self._obstacle)
            self._nccl.close(in_order=False)
        return self._obstacle

    async def _run_on_nccl(self, call: _Call, reservation: Reservation) -> Any:
        array = call.target or call.source
        assert self._nccl is not None and array is not None
        job = nccl.Job(call.name, call.op, call.root, call.source, call.packed, array.nbytes)
        try:
            result = await asyncio.wrap_future(self._nccl.run(job, reservation))
        except BaseException:
            reservation.abandon()
            self._nccl.close(in_order=False)
            raise
        if call.target is not None:
            packed = call.target.write_from(result.data.ptr, array.nbytes)
            call.target.mark().passed(result, packed, call.target)
        return call.out

    async def _run_staged(self, call: _Call) -> Any:
        staging = Staging(MAX_DEPTH)
        assert call.streams is not None
        with current_streams.standing_in_for(call.streams):
            data = staging.source(call.source or call.data)
            out = staging.target(call.out, call.target)
        await asyncio.wrap_future(staging.filled())
        arguments: Arithmetic | ExchangePlan
        if call.op is None:
            arguments = plan_exchange(self._comm, call.name, data, call.root, out)
        else:
            arguments = Arithmetic(data, call.op)
            if call.name == "reduce_scatter":
                arguments.aim_at_part(out, self._rank, self._size)
            elif out is not None:
                arguments.aim(out, arguments.array)
        return staging.land(await self._comm._executor.start_part(call.name, arguments, call.root))


def _stand_in(data: Any) -> Any:
    """Replace device arrays with host arrays that take no memory, to check a call's arguments."""
    if isinstance(data, list | tuple):
        return [_stand_in(item) for item in data]
    if not (isinstance(data, DeviceArray) or is_on_device(data)):
        return data
    array = data if isinstance(data, DeviceArray) else view(data)
    return np.ndarray(array.shape, array.dtype, np.zeros(1, array.dtype), 0, [0] * len(array.shape))
