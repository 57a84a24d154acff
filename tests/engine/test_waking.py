"""The engine resumes woken tasks itself, and they must not be able to tell."""

import asyncio
import contextvars
import itertools
import sys
import weakref

import pytest
import uvloop

from aiocomm._fast import in_critical_section
from aiocomm.testing import endpoint_pair
from tests.support import peer_process, turns

TAGS = range(20)
VARIABLE = contextvars.ContextVar("variable", default=None)


def python_task(loop, coroutine, **keywords):
    return asyncio.tasks._PyTask(coroutine, loop=loop, **keywords)


@pytest.fixture(params=["compiled", "python", "eager", "debug"])
async def any_kind_of_task(request):
    loop = asyncio.get_running_loop()
    if request.param == "eager" and sys.version_info < (3, 12):
        pytest.skip("Python 3.12 has the first eager tasks")
    factories = {"python": python_task, "eager": getattr(asyncio, "eager_task_factory", None)}
    loop.set_task_factory(factories.get(request.param))
    loop.set_debug(request.param == "debug")
    yield
    loop.set_task_factory(None)
    loop.set_debug(False)


async def asleep(function, tags=TAGS):
    """A task of `function(tag)` for each tag, once they all wait."""
    tasks = [asyncio.create_task(function(tag)) for tag in tags]
    await turns()
    return tasks


def send_to_each(endpoint, tags=TAGS):
    """Without a turn of the loop in between, so that one poll wakes them all."""
    for tag in tags:
        endpoint.send_nowait(tag, tag)


@pytest.mark.usefixtures("any_kind_of_task")
async def test_each_woken_task_is_the_current_one_and_has_its_own_context(pair):
    async def receiver(tag):
        task = asyncio.current_task()
        token = VARIABLE.set(tag)
        assert await pair.server.recv(tag) == tag
        assert (asyncio.current_task(), VARIABLE.get()) == (task, tag)
        assert not in_critical_section()
        VARIABLE.reset(token)  # This raises in any other context, even a copy.

    tasks = await asleep(receiver)
    send_to_each(pair.client)
    await asyncio.gather(*tasks)
    assert VARIABLE.get() is None


async def test_tasks_resume_in_the_order_of_their_messages(pair):
    resumed, order = [], [*TAGS[::2], *TAGS[::-2]]

    async def receiver(tag):
        resumed.append(await pair.server.recv(tag))

    tasks = await asleep(receiver)
    send_to_each(pair.client, order)
    await asyncio.gather(*tasks)
    assert resumed == order


@pytest.mark.usefixtures("any_kind_of_task")
@pytest.mark.parametrize("is_woken", [False, True])
async def test_a_task_that_another_cancels_just_then_leaves_its_message(pair, is_woken):
    async def receiver(tag):
        try:
            await pair.server.recv(tag)
        except asyncio.CancelledError as error:
            return error.args
        assert second.cancel("the reason")
        return None

    first, second = await asleep(receiver, [0, 1])
    send_to_each(pair.client, [0, 1] if is_woken else [0])
    assert await asyncio.gather(first, second) == [None, ("the reason",)]
    send_to_each(pair.client, [] if is_woken else [1])
    assert await pair.server.recv(1) == 1


async def test_a_woken_task_may_close_the_endpoint_under_the_others(pair):
    async def receiver(tag):
        await pair.server.recv(tag)
        pair.server.abort()

    tasks = await asleep(receiver)
    send_to_each(pair.client, TAGS[:10])
    _, pending = await asyncio.wait(tasks, timeout=30)
    assert not pending
    assert [task.exception() is None for task in tasks] == [tag < 10 for tag in TAGS]


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_a_task_that_stops_the_loop_strands_none_that_were_woken_with_it(
    transport, new_loop, ending
):
    async def main():
        async def receiver(tag):
            if await pair.server.recv(tag) == 3:
                raise ending
            return tag

        async with endpoint_pair(transport) as pair:
            tasks = await asleep(receiver)
            send_to_each(pair.client)
            return await asyncio.gather(*tasks, return_exceptions=True)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        loop = runner.get_loop()
        task = loop.create_task(main())
        with pytest.raises(ending):
            loop.run_until_complete(task)
        results = loop.run_until_complete(asyncio.wait_for(task, 30))
    assert isinstance(results.pop(3), ending)
    assert results == [tag for tag in TAGS if tag != 3]


async def test_tasks_that_keep_waking_each_other_starve_neither_timers_nor_other_tasks(pair):
    async def echo(endpoint, tag):
        while True:
            await endpoint.send(await endpoint.recv(tag), tag)

    tasks = [asyncio.create_task(echo(*each)) for each in itertools.product(pair, TAGS)]
    send_to_each(pair.client)
    await asyncio.sleep(0.01)
    await pair.client.send("late", len(TAGS))
    assert await pair.server.recv(len(TAGS)) == "late"
    assert all(task.cancel() for task in tasks)
    await asyncio.wait(tasks)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_the_engine_keeps_nothing_of_a_task_that_has_ended(pair, is_cancelled):
    async def receiver(tag):
        await pair.server.recv(tag)

    tasks = await asleep(receiver)
    references = list(map(weakref.ref, tasks))
    if is_cancelled:
        assert all(task.cancel() for task in tasks)
    else:
        send_to_each(pair.client)
    await asyncio.wait(tasks)
    del tasks
    await turns()
    assert not any(reference() for reference in references)


async def test_what_a_request_yields_serves_a_stepper_that_takes_it_for_a_future(pair):
    receive, calls = pair.server.recv(), []
    while (future := receive.send(None)) is None:
        pass
    assert asyncio.isfuture(future)
    assert future.get_loop() is asyncio.get_running_loop()
    with pytest.raises(asyncio.InvalidStateError):
        future.result()
    woken = asyncio.Event()
    for callback in calls.append, pytest.fail, calls.append, lambda _: woken.set():
        future.add_done_callback(callback)
    assert future.remove_done_callback(pytest.fail) == 1
    await pair.client.send("data")
    await woken.wait()
    future.add_done_callback(calls.append)
    await turns()
    assert calls == [future] * 3
    assert (future.done(), future.cancel(), future.exception()) == (True, False, None)
    assert await receive == "data"


STEADY_SERVER = """
import resource
async with aiocomm.Worker(shared_memory=SHM) as worker:
    print(await worker.listen())
    client = await worker.accept()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    for _ in range(COUNT):
        await client.send(await client.recv())
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
"""
STEADY_CLIENT = """
async with aiocomm.Worker(shared_memory=SHM) as worker:
    server = await worker.connect(ADDRESS)
    for _ in range(COUNT):
        await server.send(b"")
        await server.recv()
        time.sleep(80e-6)
"""


@pytest.mark.sampled("shm-uvloop", "uvloop-shm")
async def test_a_server_sleeps_between_steady_requests_that_spinning_could_bridge(transport):
    constants = {"SHM": transport == "shm", "COUNT": 1000}
    async with (
        peer_process(STEADY_SERVER, **constants) as server,
        peer_process(STEADY_CLIENT, ADDRESS=await server.line(), **constants),
    ):
        sleeps = int(await server.line())
    assert sleeps > constants["COUNT"] // 10
