import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocomm import StateError, Worker
from aiocomm.testing import endpoint_pair


async def on_threads(*functions):
    loop = asyncio.get_running_loop()
    pool = ThreadPoolExecutor(len(functions))
    try:
        return await asyncio.gather(*(loop.run_in_executor(pool, each) for each in functions))
    finally:
        pool.shutdown(wait=False)


@pytest.mark.parametrize("mode", ["single", "serialized", "multi"])
def test_the_thread_mode_reads_back(mode):
    assert Worker(thread_mode=mode).thread_mode == mode


async def test_single_refuses_another_thread(pair):
    client = pair.client
    receive = client.recv()
    calls = [lambda: client.send(b""), client.recv, client.flush, client.abort, client.discard]
    for call in [*calls, client.worker.flush, client.statistics, receive.result, receive.cancel]:
        with pytest.raises(StateError, match="thread_mode"):
            await on_threads(call)
    assert receive.cancel()


async def test_multi_carries_eight_threads_messages_intact(transport):
    def messages(tag):
        return [bytes([tag, number]) * (number * 900) for number in range(40)]

    async with endpoint_pair(transport, thread_mode="multi") as (client, server):

        def exchange(tag):
            sends = [client.send(message, tag) for message in messages(tag)]
            received = [server.recv(tag).result(60) for _ in sends]
            for send in sends:
                send.result(60)
            return received

        results = await on_threads(*(lambda tag=tag: exchange(tag) for tag in range(8)))
    assert results == [messages(tag) for tag in range(8)]


async def test_a_timeout_on_another_thread_leaves_the_request_going(transport):
    async with endpoint_pair(transport, thread_mode="serialized") as (client, server):
        receive = server.recv()
        with pytest.raises(TimeoutError, match="goes on"):
            await on_threads(lambda: receive.result(0.01))
        await client.send("late")
        assert await on_threads(receive.result) == ["late"]


async def test_another_thread_can_connect_and_discard(new_worker, worker):
    dialling = await new_worker(thread_mode="multi")

    def visit():
        client = dialling.endpoint(worker.address)
        client.send("from a thread").result(60)
        dialling.flush().result(60)
        client.discard().result(60)

    await on_threads(visit)
    assert await worker.recv() == "from a thread"


async def test_another_loop_is_refused(new_worker):
    worker = await new_worker(thread_mode="multi")
    with pytest.raises(StateError, match="another event loop"):
        await on_threads(lambda: asyncio.run(worker.listen()))


def test_a_thread_does_not_wait_for_a_loop_that_has_stopped():
    worker = Worker(thread_mode="multi")
    with asyncio.Runner() as runner, ThreadPoolExecutor(1) as pool:
        runner.run(worker.start())
        with pytest.raises(StateError, match="not running"):
            pool.submit(worker.recv).result()
        runner.run(worker.close())
