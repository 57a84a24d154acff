"""The rules of CUDA and NCCL that a program can break without getting an error."""

import asyncio
import concurrent.futures
import gc
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import uvloop

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import outcomes, results, world
from tests.support import turns, until

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])


class Frozen:
    """Like JAX's array: it is computed on a stream of its own, and only DLPack waits for that."""

    def __init__(self, gpu, values, has_interface):
        self._gpu, self._has_interface = gpu, has_interface
        self._array, self._values = gpu.put(np.zeros_like(values)), gpu.put(values)
        stream, self.release = gpu.busy_stream()
        with stream:
            gpu.cupy.copyto(self._array, self._values)
        self._computed = stream.submit(int)

    @property
    def __cuda_array_interface__(self):
        if not self._has_interface:
            raise AttributeError("not for this dtype")
        facts = self._array.__cuda_array_interface__
        del facts["stream"]
        return facts | {"data": (facts["data"][0], True), "version": 2}

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version=None):
        if stream != -1:
            self._gpu.cupy.streams[stream].submit(self._computed.result)
        return self._array


@pytest.mark.parametrize("has_interface", [True, False])
async def test_an_array_that_names_no_stream_is_waited_for_and_stays_read_only(
    simulated, pair, has_interface
):
    array = Frozen(simulated, [1, 2], has_interface)
    send = pair.client.send(array)
    with pytest.raises(ValueError, match="read-only"):
        pair.server.recv_into(array)
    await turns()
    assert not send.done()
    array.release.set()
    assert (await pair.server.recv()).tolist() == [1, 2]
    await send


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
async def test_no_context_is_opened_on_another_gpu(simulated, mode):
    def make_arrays():
        simulated.cupy.cuda.runtime.setDevice(2)
        return simulated.cupy.asarray(np.arange(4))[::2], simulated.cupy.asarray(np.zeros(2, int))

    async def use(x, out):
        async with world(1, device_p2p=mode) as [comm]:
            for _ in range(20):
                await comm.allreduce(x, out=out)
                await comm.sendrecv(x, 0, 0, out=out)

    with concurrent.futures.ThreadPoolExecutor(1) as maker:
        arrays = maker.submit(make_arrays).result()
    await asyncio.to_thread(uvloop.run, use(*arrays))
    assert simulated.cupy.contexts == {2}


async def test_a_thread_keeps_the_gpu_that_it_had_selected(gpu, pair):
    gpu.need(2)
    array = gpu.put([1], 1)
    with gpu.cupy.cuda.Device(0):
        await pair.client.send(array)
        assert gpu.cupy.cuda.runtime.getDevice() == 0


async def test_a_call_from_another_thread_follows_that_thread_s_stream(gpu):
    def start(call):
        with stream:
            gpu.cupy.copyto(array, later)
            return call(array)

    out = gpu.put([0])
    async with (
        endpoint_pair("shm", thread_mode="multi") as pair,
        world(1, thread_mode="multi") as [comm],
    ):
        for call in pair.client.send, comm.allreduce, lambda x: comm.alltoall([x], out=out):
            array, later = gpu.put([0]), gpu.put([7])
            stream, release = gpu.busy_stream()
            request = await asyncio.to_thread(start, call)
            await turns(200)
            assert not request.done()
            release.set()
            result = await request
            stream.synchronize()
            assert (await pair.server.recv() if result is None else gpu.get(result)) == [7]


async def test_a_stream_may_be_dropped_before_its_operation_ends(gpu, pair):
    buffer = gpu.put([0])
    with gpu.cupy.cuda.Stream():
        receive = pair.server.recv_into(buffer)
    gc.collect()
    await pair.client.send(np.array([3]))
    await receive
    await until(lambda: gpu.get(buffer).tolist() == [3])


async def test_communicators_may_be_called_in_any_order(gpu, why_staged):
    async def sum_up(comm, scale):
        arrays = [gpu.put([scale * step], comm.rank) for step in range(20)]
        totals = [await comm.allreduce(array) for array in arrays]
        with gpu.cupy.cuda.Device(comm.rank):
            return [gpu.get(total).item() for total in totals]

    gpu.need(2)
    async with world(2) as first, world(2) as second:
        order = [(first[0], 1), (second[1], 10), (second[0], 10), (first[1], 1)]
        sums = await results(sum_up(*each) for each in order)
    assert sums == [[2 * scale * step for step in range(20)] for _, scale in order]
    assert not why_staged()


async def test_a_collective_that_nccl_will_never_complete_fails(simulated):
    async with world(2) as comms:
        arrays = [simulated.put([1], comm.rank) for comm in comms]
        await results(comm.allreduce(arrays[comm.rank]) for comm in comms)
        simulated.cupy.cuda.nccl.barriers[0].abort()
        found = await outcomes(comm.allreduce(arrays[comm.rank]) for comm in comms)
    assert all(isinstance(error, RuntimeError) for error in found)
    assert any("NCCL_ERROR" in str(error) for error in found)


@pytest.mark.parametrize("returns", [True, False])
async def test_a_launch_that_blocks_is_not_aborted_under_its_feet(
    simulated,
    monkeypatch,
    why_staged,
    returns,
):
    def blocking(self, *arguments):
        monkeypatch.setattr(kind, "allReduce", launch)
        is_inside.set()
        may_return.wait()
        launch(self, *arguments)

    is_inside, may_return = threading.Event(), threading.Event()
    kind = simulated.cupy.cuda.nccl.NcclCommunicator
    launch, array = kind.allReduce, simulated.put([1])
    monkeypatch.setattr(kind, "allReduce", blocking)
    monkeypatch.setattr("aiocomm.cuda.reservations.STUCK_AFTER_SECONDS", 60 if returns else 0)
    async with world(1) as [stuck], world(1) as [other]:
        request = stuck.allreduce(array)
        await until(is_inside.is_set)
        assert request.cancel()
        later = other.allreduce(array)
        if returns:
            may_return.set()
        assert simulated.get(await later).tolist() == [1]
        may_return.set()
    assert why_staged() == (
        set() if returns else {"on rank 0, an earlier call of NCCL has not returned"}
    )


async def test_if_one_rank_cannot_start_nccl_all_stage(simulated, monkeypatch, caplog):
    def start(size, unique_id, rank):
        if rank == 1:
            raise RuntimeError("out of memory")
        return kind(size, unique_id, rank)

    kind = simulated.cupy.cuda.nccl.NcclCommunicator
    monkeypatch.setattr(simulated.cupy.cuda.nccl, "NcclCommunicator", start)
    async with world(3) as comms:
        totals = await results(comm.allreduce(simulated.put([1], comm.rank)) for comm in comms)
    assert [simulated.get(total).item() for total in totals] == [3] * 3
    assert caplog.text.count("out of memory") == 3


async def test_device_arrays_may_be_items_and_fields(gpu, pair):
    @aiocomm.register_type
    @dataclass
    class DeviceBatch:
        values: object

    pair.server.worker.register("items", lambda: (DeviceBatch(gpu.put([n])) for n in range(3)))
    assert [batch.values.item() async for batch in pair.client.stream("items")] == [0, 1, 2]
    topic = pair.server.worker.topic("weights")
    async with pair.client.subscribe("weights") as updates:
        await topic.publish({"w": gpu.put([5])})
        assert (await anext(updates))["w"].tolist() == [5]
