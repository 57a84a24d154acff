import asyncio
import contextlib

import pytest

from aiocomm import EndpointClosedError, PeerFailedError, StateError
from tests.support import turns, until


@contextlib.asynccontextmanager
async def serving(worker, handler):
    task = asyncio.create_task(worker.serve(handler))
    try:
        yield task
    finally:
        await worker.close()
        await asyncio.wait([task])


async def echo_once(endpoint):
    await endpoint.send(await endpoint.recv())


async def test_each_peer_gets_a_handler_and_is_closed_when_that_returns(worker, other):
    async with serving(worker, echo_once) as task:
        clients = [await other.connect(worker.address) for _ in range(3)]
        for number, client in reversed(list(enumerate(clients))):
            await client.send(number)
            assert [data async for data in client] == [number]
    assert task.result() is None


async def test_a_handler_that_raises_is_logged_and_costs_only_its_endpoint(worker, other, caplog):
    async def invert(endpoint):
        await endpoint.send(1 / await endpoint.recv())

    async with serving(worker, invert):
        bad, good = [await other.connect(worker.address) for _ in range(2)]
        await bad.send(0)
        with pytest.raises(PeerFailedError):
            await bad.recv()
        await good.send(2)
        assert await good.recv() == 0.5
    assert "ZeroDivisionError" in caplog.text


async def test_a_peer_that_leaves_its_handler_is_no_error(worker, other, caplog):
    async with serving(worker, echo_once):
        (await other.connect(worker.address)).abort()
        await until(lambda: worker.statistics().endpoints == 0)
    assert not caplog.records


async def test_close_lets_running_handlers_finish(worker, other):
    async with serving(worker, echo_once):
        client = await other.connect(worker.address)
        closing = asyncio.create_task(worker.close())
        await turns()
        assert not closing.done()
        await client.send("last")
        assert [data async for data in client] == ["last"]
        await closing


async def test_close_cancels_handlers_that_outstay_and_delivers_what_they_sent(new_worker, other):
    async def stay(endpoint):
        await endpoint.send("sent")
        await asyncio.Event().wait()

    worker = await new_worker(close_timeout=0.2)
    await worker.listen()
    async with serving(worker, stay):
        client = await other.connect(worker.address)
        await until(client.probe)
    assert await client.recv() == "sent"
    with pytest.raises(EndpointClosedError):
        await client.recv()


async def test_several_handlers_may_close_their_worker(new_worker, other):
    returned = []

    async def shut_down(endpoint):
        await endpoint.recv()
        await worker.close()
        returned.append(endpoint)

    worker = await new_worker(close_timeout=None)
    await worker.listen()
    async with serving(worker, shut_down):
        for client in [await other.connect(worker.address) for _ in range(2)]:
            await client.send("stop")
        await until(lambda: len(returned) == 2)


async def test_cancelling_serve_leaves_the_running_handlers(worker, other):
    async with serving(worker, echo_once) as task:
        client = await other.connect(worker.address)
        await turns()
        task.cancel()
        await client.send("still served")
        assert await client.recv() == "still served"


async def test_serve_needs_a_handler_and_a_listener(other):
    with pytest.raises(TypeError):
        await other.serve(None)
    with pytest.raises(StateError, match="listen"):
        await other.serve(echo_once)
