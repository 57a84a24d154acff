import asyncio
import collections

import numpy as np
import pytest

import aiocomm
from tests.collectives.worlds import errors, results, world
from tests.support import turns

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])


async def check_collectives(gpu, comm, device, count):
    rank, size = comm.rank, comm.world_size
    values = (np.arange(size * size * count, dtype=np.float32) % 101).reshape(size, size, count)
    x, whole = gpu.put(values[rank], device), gpu.put(np.zeros(size * count, np.float32), device)

    async def check(request, expected):
        result = await request
        assert hasattr(result, "__cuda_array_interface__")
        with gpu.cupy.cuda.Device(device):
            assert np.array_equal(gpu.get(result).ravel(), expected.ravel())

    await check(comm.allgather(x[0], out=whole), values[:, 0])
    await check(comm.alltoall(x, out=whole), values[:, rank])
    await check(comm.broadcast(x, size - 1, out=whole), values[-1])
    await check(comm.reduce_scatter(x), values.sum(0)[rank])
    await check(comm.reduce_scatter(x, "MAX", out=whole[:count]), values.max(0)[rank])
    await check(comm.allreduce(x[:, ::2], "min"), values.min(0)[:, ::2])
    await check(comm.sendrecv(x, (rank + 1) % size, (rank - 1) % size, out=whole), values[rank - 1])
    if rank == 0:
        await check(comm.reduce(x), values.sum(0))
    else:
        assert await comm.reduce(x) is None
    await check(comm.scan(x), values[: rank + 1].sum(0))
    await check(comm.allreduce(x, out=x), values.sum(0))


@pytest.mark.parametrize("count", [4, 1 << 18])
@pytest.mark.parametrize("size", [1, 2, 3])
async def test_ranks_with_a_gpu_each_use_nccl(gpu, why_staged, size, count):
    gpu.need(size)
    async with world(size) as comms:
        await results(check_collectives(gpu, comm, comm.rank, count) for comm in comms)
    assert not why_staged()


@pytest.mark.parametrize("count", [4, 1 << 18])
@pytest.mark.parametrize("placement", ["shm", "mixed"])
async def test_ranks_that_share_a_gpu_stage(gpu, why_staged, placement, count):
    async with world(3, placement) as comms:
        await results(check_collectives(gpu, comm, 0, count) for comm in comms)
    assert why_staged() == {"two ranks share a GPU"}


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({"device_p2p": "disabled"}, set()),
        ({"device_p2p": "enabled"}, {"on rank 0, the data is small"}),
        ({"reproducible": True}, {"on rank 0, reproducible is set"}),
    ],
)
async def test_options_keep_a_reduction_from_nccl(gpu, why_staged, options, reasons):
    async with world(1, **options) as [comm]:
        assert gpu.get(await comm.allreduce(gpu.put([3]))).tolist() == [3]
        assert comm._device_collectives._nccl is None
    assert why_staged() == reasons


async def test_required_refuses_to_stage(gpu):
    async with world(2, device_p2p="required") as comms:
        with pytest.raises(aiocomm.NotSupportedError, match="required"):
            comms[0].send(gpu.put([1]), 1)
        calls = (comm.allreduce(gpu.put([1])) for comm in comms)
        found = await errors(calls, aiocomm.AiocommError, "two ranks share a GPU")
        assert aiocomm.NotSupportedError in map(type, found)


async def test_what_nccl_lacks_is_staged(gpu, why_staged):
    gpu.need(2)
    async with world(2) as comms:
        ors = await results(c.allreduce(gpu.put([1 + c.rank], c.rank), "bor") for c in comms)
        outs = [gpu.put([0] * 3, c.rank) for c in comms]
        await results(
            c.allgather(gpu.put([c.rank] * (1 + c.rank), c.rank), out=outs[c.rank]) for c in comms
        )
    assert gpu.get(ors[0]).tolist() == [3] and gpu.get(outs[0]).tolist() == [0, 1, 1]
    assert len(why_staged()) == 2


async def test_if_nccl_does_not_start_all_ranks_stage(gpu, monkeypatch, caplog):
    def refuse(*arguments):
        raise RuntimeError("no way between the GPUs")

    gpu.need(2)
    from cupy.cuda import nccl

    monkeypatch.setattr(nccl, "NcclCommunicator", refuse)
    async with world(2) as comms:
        await results(check_collectives(gpu, comm, comm.rank, 4) for comm in comms)
    assert caplog.text.count("no way between the GPUs") == 2


async def test_without_a_device_out_data_arrives_on_the_host(gpu, transport):
    async with world(2, transport) as (root, other):
        state, out = {"w": gpu.put([1.5])}, gpu.put([0, 0])
        same, copy = await results([root.broadcast(state), other.broadcast()])
        assert same is state and copy["w"].tolist() == [1.5]
        await results([root.gather(np.array([4]), out=out), other.gather(gpu.put([5]))])
        own, _ = await results([root.scatter(gpu.put([[1], [2]])), other.scatter(out=out[:1])])
        assert own.tolist() == [1] and gpu.get(out).tolist() == [2, 5]


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
async def test_a_collective_waits_for_its_stream_and_the_loop_does_not(gpu, mode):
    async with world(1, device_p2p=mode) as [comm]:
        x, later = gpu.put([0]), gpu.put([7])
        await comm.allreduce(x)
        stream, release = gpu.busy_stream()
        with stream:
            gpu.cupy.copyto(x, later)
            request = comm.allreduce(x)
        after = comm.barrier()
        await turns()
        assert not request.done() and not after.done()
        release.set()
        total = await request
        stream.synchronize()
        assert gpu.get(total).tolist() == [7]
        await after


@pytest.mark.parametrize("mode", ["preferred", "disabled"])
async def test_a_cancelled_collective_aborts_the_others_and_writes_nothing(gpu, mode):
    gpu.need(2)
    async with world(2, device_p2p=mode) as comms:
        arrays = [gpu.put([1], comm.rank) for comm in comms]
        await results(comm.allreduce(arrays[comm.rank]) for comm in comms)
        stream, release = gpu.busy_stream()
        with stream:
            first = comms[0].allreduce(arrays[0], out=arrays[0])
        second = asyncio.create_task(comms[1].allreduce(arrays[1]))
        await turns(200)
        assert first.cancel()
        await errors([second], aiocomm.AbortedError, "rank 0 cancelled")
        release.set()
        stream.synchronize()
        assert gpu.get(arrays[0]).tolist() == [1]


async def test_mistakes_are_named(gpu):
    async with world(2) as (first, second):
        x = gpu.put([1.0, 2.0])
        for error, phrase, call in [
            (ValueError, "3 elements", lambda: first.allreduce(x, out=gpu.put([0.0] * 3))),
            (TypeError, "int64", lambda: first.allreduce(x, out=gpu.put([0, 0]))),
            (TypeError, "op", lambda: first.allreduce(x, None)),
            (ValueError, "2 ranks", lambda: first.alltoall(x[:1], out=x)),
        ]:
            with pytest.raises(error, match=phrase):
                call()
        calls = [first.allreduce(x), second.allreduce(np.ones(2))]
        await errors(calls, aiocomm.MismatchError, "rank 0 passed a device array as x")


@pytest.mark.parametrize("as_deque", [False, True])
async def test_single_elements_are_dealt_only_once_the_device_has_them(gpu, as_deque):
    async with world(2) as comms:
        arrays, later = [gpu.put([0, 0]) for _ in comms], [gpu.put([1, 2]), gpu.put([11, 12])]
        stream, release = gpu.busy_stream()
        with stream:
            for array, values in zip(arrays, later, strict=True):
                gpu.cupy.copyto(array, values)
            items = [collections.deque([x[0, ...], x[1, ...]]) if as_deque else x for x in arrays]
            requests = [comm.alltoall(items[comm.rank]) for comm in comms]
        release.set()
        assert np.array_equal(await results(requests), [[1, 11], [2, 12]])
