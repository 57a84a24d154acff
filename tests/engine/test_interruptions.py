"""Finalizers, signal handlers and other threads, at each point of an operation in turn."""

import asyncio
import contextlib
import itertools
import logging
import sys
import threading
import weakref

import numpy as np
import pytest
import uvloop

from aiocomm import StateError
from aiocomm._fast import in_critical_section
from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import world
from tests.engine.helpers import KiB, assert_nothing_unread, assert_same, pattern, turn_until
from tests.interruptions import (
    at_every_point,
    at_one_point,
    constant_interruptions,
    handling_signal,
    send_signal,
)
from tests.support import certificates

pytestmark = pytest.mark.interrupts_itself

SIZES = [100, 100 * KiB]  # one frame, and several
MOST_POINTS = 100_000

# Since Python 3.12 the collector starts only in Python code, and on uvloop a section may run none.
LOOPS = {"asyncio": asyncio} | ({"uvloop": uvloop} if sys.version_info < (3, 12) else {})
on_loops_with_points = pytest.mark.asyncio(loop_factories=list(LOOPS))


class Interrupt(KeyboardInterrupt):
    pass


def raise_interrupt():
    raise Interrupt


@pytest.fixture(params=["shm", "tcp", "tls"])
def connect(request, tmp_path):
    options = {"tls": certificates(tmp_path)()} if request.param == "tls" else {}
    return lambda: endpoint_pair(request.param, segment_size=32 * KiB, spin=0, **options)


@pytest.fixture
async def pair(connect):
    async with connect() as connected:
        yield connected


@pytest.fixture(params=list(LOOPS))
def loop(request):
    """One that the test turns by hand, since an interrupt would end a task."""
    with contextlib.closing(LOOPS[request.param].new_event_loop()) as loop:
        yield loop


@contextlib.contextmanager
def entered(loop, manager):
    value = loop.run_until_complete(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        loop.run_until_complete(manager.__aexit__(type(error), error, None))
        raise
    loop.run_until_complete(manager.__aexit__(None, None, None))


def turn_until_done(loop, *requests, then=lambda: None):
    """`then` runs before the loop stops, since uvloop does not survive an interrupt as it stops."""
    deadline, is_over = loop.time() + 60, False

    def look():
        nonlocal looking, is_over
        if is_over := all(request.done() for request in requests) or loop.time() > deadline:
            then()
            loop.stop()
        else:
            looking = loop.call_soon(look)

    looking = loop.call_soon(look)
    try:
        # After an interrupt uvloop still runs that turn's callbacks, so a stop may be left over.
        while not is_over:
            loop.run_forever()
    finally:
        looking.cancel()
        requests = ()  # `look` is in a cycle, and dropping a receive is part of the tests


def let_signals_in():
    """Python looks for pending signals at the start of each function."""


def finish(loop, request):
    turn_until_done(loop, request)
    return request.result()


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@on_loops_with_points
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("thread", ["collector", "another thread"])
async def test_a_receive_that_is_dropped_at_any_point_leaves_its_message_whole(pair, size, thread):
    holder, buffer = [], np.empty(size, np.uint8)

    def drop_and_reuse():
        holder.clear()
        buffer[:] = 0

    intrude = drop_and_reuse if thread == "collector" else lambda: on_another_thread(drop_and_reuse)
    for point in range(MOST_POINTS):
        sent = pattern(size, point)
        holder.append(pair.server.recv_into(buffer))
        with at_one_point(point, intrude) as attempt:
            send = pair.client.send(sent, complete="delivered")
            await turn_until(send.done)
        drop_and_reuse()
        await send
        assert_same(await pair.server.recv(), sent)
        if not attempt.was_reached:
            break
    assert 0 < point < MOST_POINTS - 1
    assert_nothing_unread(*pair)


@pytest.mark.parametrize("size", SIZES)
def test_an_interrupt_at_any_point_loses_no_message_and_no_link(loop, connect, size):
    buffer = np.empty(size, np.uint8)
    with entered(loop, connect()) as (client, server), handling_signal(raise_interrupt):
        for point in range(MOST_POINTS):
            sent, before = pattern(size, point), client.statistics().messages_sent
            was_raised = False
            try:
                with at_one_point(point, send_signal) as attempt:
                    turn_until_done(
                        loop, server.recv_into(buffer), client.send(sent), then=attempt.give_up
                    )
            except Interrupt:
                was_raised = True
            assert was_raised == attempt.was_reached
            finish(loop, client.flush())
            if client.statistics().messages_sent > before:
                assert_same(finish(loop, server.recv()), sent)
            assert_nothing_unread(client, server)
            if not attempt.was_reached:
                break
    assert 0 < point < MOST_POINTS - 1


@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.sampled("shm")
def test_an_interrupt_at_any_point_of_a_collective_leaves_its_result_right(loop, placement):
    with entered(loop, world(2, placement, spin=0)) as comms, handling_signal(raise_interrupt):
        for point in range(MOST_POINTS):
            first, second = (np.arange(10_000.0) + point + comm.rank for comm in comms)
            expected, request = first + second, comms[0].allreduce(first)
            with contextlib.suppress(Interrupt), at_one_point(point, send_signal) as attempt:
                turn_until_done(
                    loop, request, comms[1].allreduce(second, out=second), then=attempt.give_up
                )
            assert_same(finish(loop, request), expected)
            turn_until_done(loop, *(barriers := [comm.barrier() for comm in comms]))
            assert [barrier.result() for barrier in barriers] == [None, None]
            assert_same(second, expected)
            if not attempt.was_reached:
                break
    assert 0 < point < MOST_POINTS - 1


async def test_messages_and_calls_work_with_a_collection_and_a_signal_at_every_point(pair):
    pair.server.worker.register("double", lambda value: value * 2)
    payloads = [b"", {"a": [1, np.arange(3)]}, pattern(100 * KiB), pattern(9000)[::3]]
    with constant_interruptions():
        for payload, complete in itertools.product(payloads, ["local", "matched"]):
            receive = pair.server.recv()
            await pair.client.send(payload, complete=complete)
            assert_same(await receive, payload)
        assert await pair.client.call("double", 21) == 42
        await pair.client.close()


@on_loops_with_points
async def test_a_finalizer_that_interrupts_the_engine_cannot_enter_it(pair):
    refusals = []

    def try_to_send():
        try:
            pair.client.send(b"from a finalizer").release()
        except StateError as error:
            refusals.append(str(error))

    with at_every_point(try_to_send):
        receive = pair.server.recv()
        await pair.client.send(pattern(100 * KiB))
        assert_same(await receive, pattern(100 * KiB))
    await pair.client.flush()
    assert pair.server.probe() is None
    assert refusals and all("call_soon_threadsafe" in refusal for refusal in refusals)


@on_loops_with_points
async def test_a_finalizer_that_interrupts_the_engine_can_abort_an_endpoint(pair):
    with at_one_point(0, pair.client.abort) as attempt:
        pair.server.recv().release()
        await turn_until(lambda: attempt.was_reached and pair.client.closed)
    with pytest.raises(ConnectionError):
        await pair.server.recv()


async def test_a_buffers_finalizer_runs_outside_the_engine_and_may_use_it(pair):
    sent, seen = pattern(4096 * KiB).copy(), []

    def on_freed():
        seen.append(in_critical_section())
        pair.client.send(b"freed", tag=1).release()

    weakref.finalize(sent, on_freed)
    pair.client.send(sent).release()
    del sent
    assert_same(await pair.server.recv(), pattern(4096 * KiB))
    assert await pair.server.recv(tag=1) == b"freed"
    assert seen == [False]


async def test_a_signal_reaches_a_call_handler_that_blocks(pair):
    signalled = []

    def wait_for_signal():
        send_signal()
        while not signalled:
            let_signals_in()
        return "woken"

    pair.server.worker.register("wait", wait_for_signal)
    with handling_signal(lambda: signalled.append(True)):
        assert await pair.client.call("wait") == "woken"


class Noisy(bytearray):
    """Its finalizer runs Python code, where an exception from a signal's handler would be lost."""

    def __del__(self):
        let_signals_in()


def test_an_interrupt_at_any_point_is_not_lost_in_a_buffers_finalizer(loop, connect):
    with entered(loop, connect()) as (_, server), handling_signal(raise_interrupt):
        for point in range(MOST_POINTS):
            receive, was_raised = server.recv_into(Noisy(8)), False
            try:
                with at_one_point(point, send_signal) as attempt:
                    receive.cancel()
                    attempt.give_up()
                    let_signals_in()
            except Interrupt:
                was_raised = True
            assert was_raised == attempt.was_reached
            if not attempt.was_reached:
                break


def test_a_held_signals_exception_does_not_become_a_call_handlers(loop, connect):
    with entered(loop, connect()) as (client, server), handling_signal(raise_interrupt):
        # The handler's own signal is held, since the section goes on to the next call at once.
        server.worker.register("signal", SignalsWhenSent)
        server.worker.register("echo", lambda value: value)
        calls = [client.call("signal"), client.call("echo", 1)]
        calls[0].release()
        with pytest.raises(Interrupt):
            turn_until_done(loop, calls[1])
        assert finish(loop, calls[1]) == 1


class SignalsWhenSent:
    """Encoding it fails, inside a section, and leaves a signal pending there."""

    def __dlpack_device__(self):
        send_signal()
        raise TypeError("not an array")

    __dlpack__ = __dlpack_device__


async def test_log_handlers_run_outside_the_engine(pair):
    class Recorder(logging.Handler):
        def emit(self, record):
            seen.append(in_critical_section())

    async def fail_when_cancelled():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            raise ValueError("too late")

    seen, started, recorder = [], asyncio.Event(), Recorder()
    pair.server.worker.register("fail", fail_when_cancelled)
    logging.getLogger("aiocomm").addHandler(recorder)
    try:
        call = pair.client.call("fail")
        await started.wait()
        call.cancel()
        await turn_until(lambda: seen)
    finally:
        logging.getLogger("aiocomm").removeHandler(recorder)
    assert seen == [False]
