import sys

import numpy as np
import pytest

import aiocomm
from tests.support import turns

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])


@pytest.mark.parametrize("count", [0, 4, 1 << 18])
async def test_a_message_goes_between_device_and_host_arrays(gpu, pair, count):
    values = np.arange(count, dtype=np.float32).reshape(2, -1)
    buffer = gpu.put(np.zeros_like(values))
    for data in gpu.put(values), -values:
        receive = pair.server.recv_into(buffer)
        await pair.client.send(data)
        assert (await receive).nbytes == values.nbytes
        assert np.array_equal(gpu.get(buffer), data if isinstance(data, np.ndarray) else values)


async def test_device_arrays_in_structures_and_calls_arrive_on_the_host(gpu, pair):
    await pair.client.send({"layers": (gpu.put([[1, 2], [3, 4]])[:, ::-1], 5)})
    array, number = (await pair.server.recv())["layers"]
    assert (array.tolist(), number) == ([[2, 1], [4, 3]], 5)
    pair.server.worker.register("double", lambda x: gpu.put(2 * x))
    assert (await pair.client.call("double", gpu.put([4]))).tolist() == [8]


async def test_a_short_message_fills_the_start_of_a_strided_buffer(gpu, pair):
    buffer = gpu.put(np.zeros(6, np.int16))
    await pair.client.send(np.array([7, 8], np.int16))
    await pair.server.recv_into(buffer[::2])
    assert gpu.get(buffer).tolist() == [7, 0, 8, 0, 0, 0]


async def test_a_send_waits_for_its_stream_and_keeps_its_place(gpu, pair):
    array, later = gpu.put([0, 0]), gpu.put([1, 2])
    stream, release = gpu.busy_stream()
    with stream:
        gpu.cupy.copyto(array, later)
        send = pair.client.send(array)
    await pair.client.send("second")
    await pair.client.send("apart", tag=1)
    flush = pair.client.flush()
    assert await pair.server.recv(1) == "apart"
    await turns()
    assert not send.done() and not flush.done()
    release.set()
    assert (await pair.server.recv()).tolist() == [1, 2]
    assert await pair.server.recv() == "second"
    await send
    await flush


async def test_a_receive_lands_in_its_streams_order(gpu, pair):
    buffer, earlier = gpu.put([0]), gpu.put([1])
    stream, release = gpu.busy_stream()
    with stream:
        gpu.cupy.copyto(buffer, earlier)
        receive = pair.server.recv_into(buffer)
    await pair.client.send(np.array([2]))
    await receive
    release.set()
    stream.synchronize()
    assert gpu.get(buffer).tolist() == [2]


async def test_cancelling_sends_nothing_and_loses_nothing(gpu, pair):
    stream, release = gpu.busy_stream()
    buffer = gpu.put([0])
    with stream:
        assert pair.client.send(buffer).cancel()
    release.set()
    receive = pair.server.recv_into(buffer)
    await pair.client.send(np.array([5]), complete="delivered")
    assert receive.cancel()
    assert (await pair.server.recv()).tolist() == [5]
    assert gpu.get(buffer).tolist() == [0]


async def test_calls_that_cannot_stage_say_so(gpu, pair):
    array = gpu.put([1])
    with pair.server.worker.expose(np.zeros(1, np.int64)) as region:
        for call in pair.client.send_nowait, pair.client.recv_many, pair.client.worker.expose:
            with pytest.raises(aiocomm.NotSupportedError, match="device memory"):
                call(array)
        with pytest.raises(aiocomm.NotSupportedError, match="device memory"):
            pair.client.put(array, region.key)


async def test_torch_tensors_follow_torchs_stream(real_cupy, pair):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        sent = torch.arange(6, device="cuda").to(torch.bfloat16).reshape(2, 3).t()
        buffer = torch.empty(3, 2, dtype=torch.bfloat16, device="cuda")
        await pair.client.send(sent)
        await pair.server.recv_into(buffer)
        assert torch.equal(buffer, sent)


async def test_without_cupy_a_device_array_is_never_read(pair, monkeypatch):
    class Foreign:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (1,), "typestr": "<f4", "data": (8, False), "version": 3}

    monkeypatch.setitem(sys.modules, "cupy", None)
    async with aiocomm.init() as comm:
        for call in pair.client.send, pair.client.recv_into, comm.allreduce, comm.allgather:
            with pytest.raises(aiocomm.NotSupportedError, match=r"aiocomm\[cuda\]"):
                call(Foreign())
