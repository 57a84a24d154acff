"""Flush, close, discard and abort, on endpoints and on workers."""

import asyncio
import contextlib
import itertools
import logging

import pytest

from aiocomm import DiscardedError, EndpointClosedError, PeerFailedError, Worker
from aiocomm.testing import ScriptedLink, ScriptedTransport, endpoint_pair
from aiocomm.transports import LinkStatus
from tests.support import turns, until

CAP = 64 << 10
OVER_CAP = bytes(2 * CAP)  # stays queued until a receive asks for it


@pytest.fixture
async def tight(transport):
    async with endpoint_pair(transport, max_unread_bytes=CAP) as pair:
        yield pair


@pytest.mark.parametrize("of", ["endpoint", "worker"])
async def test_flush_waits_for_queued_sends(tight, of):
    client, server = tight
    client.send(OVER_CAP).release()
    flush = (client if of == "endpoint" else client.worker).flush()
    await client.send(b"other tag", 1, complete="delivered")
    assert not flush.done()
    receive = server.recv()
    await flush
    assert receive.result() == OVER_CAP


@pytest.mark.parametrize("of", ["endpoint", "worker"])
async def test_close_waits_for_queued_sends(tight, of):
    client, server = tight
    send = client.send(OVER_CAP)
    closing = asyncio.create_task((client if of == "endpoint" else client.worker).close())
    await turns()
    assert not closing.done()
    assert (await asyncio.gather(server.recv(), send, closing))[0] == OVER_CAP
    with pytest.raises(EndpointClosedError, match="closed the endpoint"):
        await server.recv()


async def test_close_ends_our_receives_and_drops_input(pair):
    client, server = pair
    await server.send(b"never read", 1, complete="delivered")
    receive = client.recv()
    await client.close()
    with pytest.raises(EndpointClosedError, match="closed here"):
        await receive
    for call in (client.recv, client.flush, lambda: client.send(b"")):
        with pytest.raises(EndpointClosedError):
            call()
    assert client.closed
    assert client.worker.statistics().unread_messages == 0
    assert [data async for data in server] == []
    with pytest.raises(EndpointClosedError):
        await server.send(b"too late")


@pytest.mark.parametrize("of", ["endpoint", "worker"])
async def test_close_times_out_if_sends_remain(transport, of):
    options = {"max_unread_bytes": CAP, "close_timeout": 0.02}
    async with endpoint_pair(transport, **options) as (client, server):
        send = client.send(OVER_CAP)
        with pytest.raises(TimeoutError, match="close_timeout"):
            await (client if of == "endpoint" else client.worker).close()
        with pytest.raises(EndpointClosedError):
            await send
        await server.wait_closed()
        with pytest.raises(PeerFailedError):
            await server.recv()


async def test_a_cancelled_close_goes_on(tight):
    client, server = tight
    client.send(OVER_CAP).release()
    closing = asyncio.create_task(client.close())
    await turns()
    closing.cancel()
    assert [data async for data in server] == [OVER_CAP]
    await client.wait_closed()


async def test_a_cancelled_worker_close_aborts(tight):
    client, server = tight
    client.send(OVER_CAP).release()
    closing = asyncio.create_task(client.worker.close())
    await turns()
    closing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await closing
    await server.wait_closed()
    with pytest.raises(PeerFailedError):
        await server.recv()


async def test_closing_before_the_handshake_still_sends_and_takes_no_input(worker, other):
    client = other.endpoint(worker.address)
    sends = [client.send(number) for number in range(40)]
    closing = asyncio.create_task(client.close())
    server = await worker.accept()
    unwanted = server.send(b"unwanted")
    assert [data async for data in server] == list(range(40))
    await asyncio.gather(closing, *sends)
    with contextlib.suppress(EndpointClosedError):
        await unwanted
    assert other.probe() is None
    assert other.statistics().endpoints == other.statistics().committed_bytes == 0


async def test_discard_purges_queued_sends_and_flushes_the_rest(tight):
    client, server = tight
    await client.send(b"left")
    queued, purged = [client.send(OVER_CAP, tag) for tag in (1, 2)], []
    discard = client.discard(purged.append)
    assert purged == queued
    for send in queued:
        with pytest.raises(DiscardedError):
            await send
    await discard
    assert await server.recv() == b"left"
    with pytest.raises(EndpointClosedError):
        await server.recv(1)


async def test_discard_finishes_a_send_whose_payload_has_started():
    async with endpoint_pair(ScriptedTransport(), segment_size=1024) as (client, server):
        link = ScriptedLink.of(client)
        full = itertools.repeat(LinkStatus.NO_RESOURCE)
        link.script(send_frame=itertools.chain([LinkStatus.OK] * 3, full))
        started = client.send(bytes(10_000))
        await until(lambda: len(link.frames) == 3)
        discard = client.discard(pytest.fail)
        link.script(send_frame=[])
        link.resume()
        await asyncio.gather(started, discard)
        assert [data async for data in server] == [bytes(10_000)]


async def test_abort_fails_everything_on_both_sides(tight):
    client, server = tight
    ours = [client.send(OVER_CAP, 1), client.recv(), client.flush()]
    theirs = [server.send(OVER_CAP, 1), server.recv(), server.flush()]
    client.abort()
    for request in ours:
        with pytest.raises(EndpointClosedError, match="aborted here"):
            request.result()
    for request in theirs:
        with pytest.raises(PeerFailedError, match=r"127\.0\.0\.1"):
            await request
    await server.close()


@pytest.mark.parametrize("of", ["endpoint", "worker"])
async def test_leaving_a_block_by_an_exception_aborts(pair, of):
    with pytest.raises(ZeroDivisionError):
        async with pair.client if of == "endpoint" else pair.client.worker:
            raise ZeroDivisionError
    with pytest.raises(PeerFailedError):
        await pair.server.recv()


ENDINGS = {
    "close": lambda endpoint: asyncio.ensure_future(endpoint.close()),
    "discard": lambda endpoint: endpoint.discard(),
    "abort": lambda endpoint: endpoint.abort() or asyncio.sleep(0),
}


@pytest.mark.parametrize("where", ["same side", "both sides"])
async def test_any_two_endings_can_overlap(worker, other, where):
    for first, second, steps in itertools.product(ENDINGS, ENDINGS, range(3)):
        client, server = await other.connect(worker.address), await worker.accept()
        sends = [side.send(bytes(3 << 20)) for side in (client, server)]
        endings = [ENDINGS[first](client)]
        await turns(steps)
        endings.append(ENDINGS[second](client if where == "same side" else server))
        await asyncio.gather(*endings, client.wait_closed(), server.wait_closed())
        await asyncio.gather(*sends, return_exceptions=True)
        await asyncio.gather(client.close(), server.close())
        for side in (worker, other):
            assert side.statistics().endpoints == side.statistics().committed_bytes == 0


async def test_worker_close_does_not_wait_for_an_open_discard():
    async with endpoint_pair(ScriptedTransport(), close_timeout=None) as (client, _):
        ScriptedLink.of(client).script(send_frame=itertools.repeat(LinkStatus.NO_RESOURCE))
        client.discard().release()
        await client.worker.close()
        assert ScriptedLink.of(client).calls["destroy"] == 1


async def finished_and_held(transport, **options):
    async with endpoint_pair(transport, **options) as (client, server):
        held = [client.send(b""), server.recv()]
        await until(lambda: all(request.done() for request in held))
    return held


async def test_each_forgotten_request_warns_when_its_worker_closes(transport):
    with pytest.warns(ResourceWarning, match="neither awaited nor released") as caught:
        await finished_and_held(transport)
    assert len(caught) == 2


async def test_ignore_request_leak_silences_that(transport, recwarn):
    await finished_and_held(transport, ignore_request_leak=True)
    assert not recwarn


async def test_workers_made_over_and_over_leave_nothing(worker):
    for number in range(30):
        async with Worker() as short_lived:
            client = await short_lived.connect(worker.address)
            await (await worker.accept()).send(b"stale", complete="delivered")
            await client.send(number)
        assert await worker.recv() == number
    await until(lambda: worker.statistics().endpoints == 0)
    assert worker.statistics().committed_bytes == 0


async def test_statistics_count_what_happened(tight, transport):
    client, server = tight
    await client.send(b"12345", complete="delivered")
    queued = client.send(OVER_CAP, 1)
    sender, receiver = client.statistics(), server.statistics()
    assert (sender.messages_sent, sender.bytes_sent, sender.queued_sends) == (1, 5, 1)
    assert (receiver.messages_received, receiver.bytes_received) == (1, 5)
    assert receiver.unread_messages == server.worker.statistics().unread_messages == 1
    assert sender.transport == transport
    assert client.worker.statistics().open_requests == 1
    queued.cancel()
    assert client.worker.statistics().open_requests == client.statistics().queued_sends == 0


async def test_connections_and_failures_are_logged_under_aiocomm(worker, other, caplog):
    caplog.set_level(logging.DEBUG, "aiocomm")
    client = await other.connect(worker.address)
    (await worker.accept()).abort()
    await client.wait_closed()
    logged = [(name, level) for name, level, text in caplog.record_tuples if "127.0.0.1" in text]
    assert logged == [("aiocomm.endpoint", logging.DEBUG)] * 2 + [
        ("aiocomm.endpoint", logging.INFO)
    ]
