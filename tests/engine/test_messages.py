import asyncio
import contextlib
import random

import numpy as np
import pytest

import aiocomm
from aiocomm import ANY, Message, Status
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import LONG, KiB, MiB, assert_nothing_unread, pattern, round_trips
from tests.support import peer_process, turns, until


@contextlib.asynccontextmanager
async def hub(transport, count):
    """A worker, and the two ends of each of its `count` connections."""
    options = {"shared_memory": transport == "shm"}
    async with aiocomm.Worker(**options) as worker, aiocomm.Worker(**options) as others:
        address = await worker.listen()
        yield worker, [(await others.connect(address), await worker.accept()) for _ in range(count)]


async def test_every_bit_of_a_tag_is_the_users(pair):
    tags = [0, 2**64 - 1, *(1 << bit for bit in range(64))]
    for tag in tags:
        await pair.client.send(tag, tag)
    for tag in reversed(tags):
        assert await pair.server.recv_message(tag) == Message(tag, tag, pair.server)
    await pair.client.send("numpy", np.uint64(2**63))
    assert await pair.server.recv(2**63) == "numpy"


async def test_a_mask_says_which_bits_must_match(pair):
    for tag in 0x1A, 0x2B, 0x1C, 0x3B:
        await pair.client.send(tag, tag)
    assert await pair.server.recv(0xFB, mask=0x0F) == 0x2B
    assert await pair.server.recv(0x10, mask=0xF0) == 0x1A
    assert await pair.server.recv(99, mask=0) == 0x1C
    assert await pair.server.recv(ANY) == 0x3B


async def test_the_oldest_posted_receive_wins_whatever_its_kind(pair):
    server, worker = pair.server, pair.server.worker
    starts = [
        lambda: server.recv(5),
        lambda: server.recv(ANY),
        lambda: server.recv(1, mask=1),
        lambda: worker.recv(5),
        lambda: worker.recv(ANY),
    ] * 12
    random.Random(2).shuffle(starts)
    bystanders = [server.recv(tag) for tag in range(100, 120)]
    receives = [start() for start in starts]
    for number in range(len(receives)):
        await pair.client.send(number, 5)
    assert await asyncio.gather(*receives) == list(range(len(receives)))
    assert all(receive.cancel() for receive in bystanders)


async def test_messages_of_all_sizes_are_matched_in_send_order(transport):
    sizes = [MiB, 0, 1023, 300_000, 1024, 1, 1025, 70_000] * 3
    async with endpoint_pair(transport, segment_size=KiB, max_unread_bytes=100 * KiB) as pair:
        sends = [pair.client.send(pattern(size, size), tag) for tag, size in enumerate(sizes)]
        for tag, size in enumerate(sizes):
            message = await pair.server.recv_message(ANY)
            assert message.tag == tag
            assert np.array_equal(message.data, pattern(size, size))
        await asyncio.gather(*sends)


async def test_a_worker_receives_from_all_its_endpoints_and_names_the_source(transport):
    async with hub(transport, 3) as (worker, connections):
        for client, server in connections:
            await client.send("data", 7, complete="delivered")
            assert worker.probe(ANY).source is server
            assert await worker.recv_message(ANY) == Message("data", 7, server)
            await client.send(b"12")
            assert await worker.recv_into(bytearray(9)) == Status(0, 2, server)
        for client, _ in connections:
            await client.send(b"ab", complete="delivered")
        assert await worker.recv_many(bytearray(KiB)) == [b"ab"] * 3


async def test_a_busy_endpoint_does_not_starve_the_others_at_the_worker(transport):
    async with hub(transport, 2) as (worker, connections):
        for name, (client, _) in zip("ab", connections, strict=True):
            for _ in range(5):
                await client.send(name, complete="delivered")
        assert [await worker.recv() for _ in range(10)] == list("ab" * 5)


async def test_one_endpoints_end_never_fails_the_workers_receive(transport):
    async with hub(transport, 3) as (worker, connections):
        (closing, _), (dying, dead), (living, _) = connections
        receive = worker.recv()
        await closing.close()
        send = dying.send(pattern(LONG))
        await until(lambda: dead.statistics().unread_messages)
        dying.abort()
        with pytest.raises(aiocomm.EndpointClosedError):
            await send
        await dead.wait_closed()
        await living.send("alive")
        assert await receive == "alive"


async def test_early_operations_fail_if_the_peer_turns_out_to_take_no_messages():
    async with aiocomm.Worker(capabilities={"rma"}) as peer, aiocomm.Worker() as worker:
        endpoint = worker.endpoint(await peer.listen())
        for request in endpoint.send(1), endpoint.recv():
            with pytest.raises(aiocomm.NotSupportedError, match="messages"):
                await request


async def test_probe_describes_the_next_message_and_consumes_nothing(pair):
    assert pair.server.probe() is None
    await pair.client.send(np.zeros((3, 5)), 9, complete="delivered")
    assert pair.server.probe() is None
    for status in pair.server.probe(9), pair.server.probe(ANY), pair.server.probe(1, mask=1):
        assert status == Status(9, 120, pair.server)
        assert hash(status) == hash(Status(9, 120, pair.server))
    assert (await pair.server.recv(9)).shape == (3, 5)
    assert pair.server.probe(ANY) is None


async def test_probe_sees_a_message_whose_payload_waits_at_the_sender(transport):
    async with endpoint_pair(transport, max_unread_bytes=4 * KiB) as pair:
        send = pair.client.send(bytes(MiB))
        while (status := pair.server.probe()) is None:
            pass
        assert await pair.server.recv_into(bytearray(status.nbytes)) == status
        await send


async def test_frames_left_over_by_a_probe_are_still_delivered(transport):
    async with endpoint_pair(transport, spin=0) as pair:
        first, second = pair.server.recv(), pair.server.worker.recv()
        await turns()
        pair.client.send_nowait(1)
        pair.client.send_nowait(2)
        while not first.done():
            pair.server.probe(9)
        await until(second.done, timeout=10)
        assert (await first, await second) == (1, 2)


async def test_async_for_reads_tag_zero_until_an_orderly_close(pair):
    for number in range(5):
        await pair.client.send(number, tag=number % 2)
    await pair.client.close()
    assert [data async for data in pair.server] == [0, 2, 4]
    assert [await pair.server.recv(1), await pair.server.recv(1)] == [1, 3]


async def test_whole_messages_are_read_before_a_failure_which_async_for_raises(pair):
    await pair.client.send("last words", complete="delivered")
    pair.client.abort()
    await pair.server.wait_closed()
    received = []
    with pytest.raises(aiocomm.PeerFailedError):
        async for data in pair.server:
            received.append(data)
    assert received == ["last words"]


async def test_a_message_that_the_buffer_cannot_take_stays_queued(pair):
    for data, buffer, kind in [
        (np.arange(4.0), np.zeros(3), aiocomm.TruncatedError),
        (np.arange(4.0), np.zeros(4, np.int64), aiocomm.MismatchError),
        (np.arange(4).astype("M8[s]"), np.zeros(4, "M8[ms]"), aiocomm.MismatchError),
        ([1, 2], bytearray(100), aiocomm.MismatchError),
    ]:
        early = pair.server.recv_into(buffer)
        await pair.client.send(data, complete="delivered")
        for receive in early, pair.server.recv_into(buffer), pair.server.recv_many(buffer):
            with pytest.raises(kind, match="stays queued") as caught:
                await receive
            assert kind is aiocomm.MismatchError or caught.value.nbytes == 32
        assert np.array_equal(await pair.server.recv(), data)
    assert_nothing_unread(pair.server)


async def test_bytes_and_uint8_go_with_any_dtype_and_the_rest_of_the_buffer_is_untouched(pair):
    values = np.arange(1.0, 4.0)
    for data, buffer in [
        (values.tobytes(), np.zeros(5)),
        (values.view(np.uint8), np.zeros(5)),
        (values, bytearray(40)),
        (values, np.zeros(40, np.uint8)),
        (values.astype(">f8"), np.zeros(5)),
    ]:
        await pair.client.send(data)
        assert (await pair.server.recv_into(buffer)).nbytes == 24
        assert np.frombuffer(buffer).tolist() == [1, 2, 3, 0, 0]


async def test_recv_many_packs_the_waiting_messages_that_fit(transport):
    async with endpoint_pair(transport, min_multi_recv=0) as pair:
        for data in b"abc", b"", np.frombuffer(b"defg", np.uint16), b"too long", b"h":
            await pair.client.send(data)
        await pair.client.send(b"other tag", 1, complete="delivered")
        buffer = bytearray(10)
        assert await pair.server.recv_many(buffer) == [b"abc", b"", b"defg"]
        assert buffer == b"abcdefg\0\0\0"
        assert await pair.server.recv_many(np.zeros(5, np.uint16)) == [b"too long", b"h"]
        receive = pair.server.recv_many(buffer)
        await pair.client.send(b"waited")
        assert await receive == [b"waited"]


async def test_recv_many_stops_once_less_than_min_multi_recv_is_free(transport):
    async with endpoint_pair(transport, min_multi_recv=80) as pair:
        for _ in range(5):
            await pair.client.send(bytes(10), complete="delivered")
        assert len(await pair.server.recv_many(bytearray(100))) == 3
        assert len(await pair.server.recv_many(bytearray(20))) == 1


async def test_send_nowait_sends_whole_or_raises_having_sent_nothing(pair):
    for size in 10, 50_000, 200_000:
        data, sent = bytearray(size), 0
        with pytest.raises(aiocomm.WouldBlockError):
            while True:
                data[:] = sent.to_bytes(5) * (size // 5)
                pair.client.send_nowait(data)
                sent += 1
        await pair.client.flush()
        assert pair.server.statistics().unread_messages == sent
        for number in range(sent):
            assert await pair.server.recv() == number.to_bytes(5) * (size // 5)
        await round_trips(pair)


async def test_retrying_send_nowait_gets_the_credit_that_it_needs(transport):
    def sent():
        with contextlib.suppress(aiocomm.WouldBlockError):
            pair.client.send_nowait(bytes(60 * KiB))
            return True

    async with endpoint_pair(transport, max_unread_bytes=64 * KiB) as pair:
        await pair.client.send(bytes(20 * KiB))
        await pair.server.recv()
        await until(sent, timeout=10)
        assert len(await pair.server.recv()) == 60 * KiB


async def test_a_local_send_arrives_though_its_sender_blocks_its_loop_next(transport):
    sender = """
        async with aiocomm.Worker() as worker:
            endpoint = await worker.connect(address)
            await endpoint.send(bytes(size))
            input()
    """
    async with (
        aiocomm.Worker(shared_memory=transport == "shm") as worker,
        peer_process(sender, address=str(await worker.listen()), size=LONG),
    ):
        assert len(await worker.recv()) == LONG


async def test_delivered_and_flush_wait_for_the_peers_worker(transport):
    receiver = """
        async with aiocomm.Worker() as worker:
            endpoint = await worker.connect(address)
            endpoint.send_nowait("ready")
            input()
            await endpoint.wait_closed()
    """
    async with (
        aiocomm.Worker(shared_memory=transport == "shm") as worker,
        peer_process(receiver, address=str(await worker.listen())) as peer,
    ):
        endpoint = (await worker.recv_message()).source
        await endpoint.send(b"local")
        waiting = [endpoint.flush(), worker.flush(), endpoint.send(b"", complete="delivered")]
        await turns(200)
        assert not any(request.done() for request in waiting)
        peer.tell()
        await asyncio.gather(*waiting)


@pytest.mark.parametrize("size", [0, 10, MiB])
async def test_matched_waits_for_a_receive_even_one_that_is_then_cancelled(pair, size):
    send = pair.client.send(bytes(size), complete="matched")
    await pair.client.flush()
    assert pair.server.probe().nbytes == size
    await round_trips(pair)
    assert not send.done()
    pair.server.recv().cancel()
    await send
    assert await pair.server.recv() == bytes(size)


async def test_recv_many_counts_as_a_match_for_each_message(pair):
    sends = [pair.client.send(data, complete="matched") for data in (b"a", b"", b"c")]
    await pair.client.flush()
    assert await pair.server.recv_many(bytearray(KiB)) == [b"a", b"", b"c"]
    await asyncio.gather(*sends)


async def test_a_send_that_is_never_matched_fails_when_the_peer_closes(pair):
    send = pair.client.send(1, complete="matched")
    await pair.client.flush()
    await pair.server.close()
    with pytest.raises(aiocomm.EndpointClosedError):
        await send


async def test_our_own_close_is_not_taken_for_the_peers_failure(pair):
    send = pair.client.send(1, complete="matched")
    await pair.client.flush()
    discard = pair.client.discard()
    pair.client._link.fail(ConnectionResetError())  # its hanging up wins the race
    await discard
    with pytest.raises(aiocomm.EndpointClosedError):
        await send


async def test_flush_waits_for_earlier_queued_sends_and_not_for_later_ones(transport):
    async with endpoint_pair(transport, max_unread_bytes=4 * KiB) as pair:
        earlier = pair.client.send(bytes(MiB), 1)
        cancelled, flush = pair.client.flush(), pair.client.flush()
        later = pair.client.send(bytes(MiB), 2)
        assert cancelled.cancel()
        await round_trips(pair)
        assert not flush.done()
        receive = pair.server.recv(1)
        await flush
        assert (earlier.done(), receive.done(), later.done()) == (True, True, False)
        await asyncio.gather(earlier, receive, later, pair.server.recv(2))


async def test_many_flushes_behind_one_send_all_finish(pair):
    send = pair.client.send(pattern(LONG))
    flushes = [pair.client.flush() for _ in range(3000)]
    for request in *reversed(flushes), send:
        await request


async def test_flush_fails_only_if_a_message_did_not_reach_the_peer(transport):
    async with endpoint_pair(transport) as pair:
        await pair.client.send("arrives")
        await pair.server.recv()
        await pair.server.close()
        await pair.client.flush()
        await pair.client.wait_closed()
        for request in pair.client.send("too late"), pair.client.flush():
            with pytest.raises(aiocomm.EndpointClosedError):
                await request
    async with endpoint_pair(transport, max_unread_bytes=4 * KiB) as pair:
        send, flush = pair.client.send(bytes(MiB)), pair.client.flush()
        await pair.server.close()
        for request in send, flush, pair.client.flush():
            with pytest.raises(aiocomm.EndpointClosedError):
                await request


async def test_a_queued_send_sees_an_aborted_worker_as_a_failure(transport):
    options = {"shared_memory": transport == "shm", "max_unread_bytes": 4 * KiB}
    async with aiocomm.Worker(**options) as worker:
        with contextlib.suppress(ZeroDivisionError):
            async with aiocomm.Worker(**options) as failing:
                send = (await worker.connect(await failing.listen())).send(bytes(MiB))
                await until(failing.probe)
                raise ZeroDivisionError
        with pytest.raises(aiocomm.PeerFailedError):
            await send
