import asyncio
import contextlib

import numpy as np
import pytest

import aiocomm
from aiocomm import AccessError, EndpointClosedError, NotSupportedError
from aiocomm.testing import endpoint_pair
from aiocomm.transports.heap import heap
from tests.sharing.helpers import connected_process, filled, slab_bytes
from tests.support import turns, until

MIB = 1 << 20
NOISE = np.random.default_rng(0).integers(1, 256, 6 * MIB, "u1")


async def test_put_and_get_move_any_size_and_layout(ends, zeros):
    ep, owner = ends
    memory = zeros(NOISE.size + 4, "u1")
    key = owner.expose(memory).key
    for data in NOISE[:0], NOISE[:1], NOISE[:70_001], NOISE[::-2], NOISE.reshape(3, -1).T:
        memory[:] = 0
        await ep.put(data, key, 3)
        assert memory.tobytes() == (bytes(3) + data.tobytes()).ljust(memory.size, b"\0")
        for buffer in np.empty_like(data), np.empty((*data.shape, 2), "u1")[..., 0]:
            await ep.get(buffer, key, offset=3)
            assert np.array_equal(buffer, data)


async def test_offsets_count_from_the_start_of_the_exposed_view(ends, zeros):
    ep, owner = ends
    memory, buffer = zeros(8, "u1"), bytearray(3)
    key = owner.expose(memory[4:7]).key
    await ep.put(b"ab", bytearray(key), 1)
    await ep.get(buffer, key)
    assert (memory.tobytes(), buffer) == (b"\0\0\0\0\0ab\0", b"\0ab")


async def test_a_direct_copy_may_overlap_the_region():
    async with endpoint_pair() as (client, server):
        memory = filled(NOISE.size, NOISE)
        key = server.worker.expose(memory).key
        await client.put(memory[:-1], key, 1)
        assert np.array_equal(memory[1:], NOISE[:-1])
        await client.get(memory[2:], key)
        assert np.array_equal(memory[3:], NOISE[:-3])


async def test_bad_accesses_change_nothing(ends, zeros):
    ep, owner = ends
    memory = zeros(2 * MIB, "u1")
    key, read_only = owner.expose(memory).key, owner.expose(memory, writable=False).key
    with owner.expose(memory) as region:
        await ep.get(bytearray(1), region.key)
    one, buffer = np.int32(1), np.ones(8, "u1")
    for text, attempt in (
        2
        * [  # before the regions are mapped, and after
            ("outside the region", lambda: ep.put(NOISE[: memory.size], key, 1)),
            ("outside the region", lambda: ep.put(b"xx", key, 2**64 - 1)),
            ("outside the region", lambda: ep.put(b"", key, memory.size + 1)),
            ("outside the region", lambda: ep.get(buffer, key, memory.size - 7)),
            ("outside the region", lambda: ep.atomic(key, "sum", np.ones(MIB, "i2"), 2)),
            ("read-only", lambda: ep.put(b"x", read_only)),
            ("read-only", lambda: ep.atomic(read_only, "sum", one)),
            ("misaligned", lambda: ep.atomic(key, "sum", one, 2)),
            ("no region with this key", lambda: ep.put(b"x", region.key)),
            ("no region with this key", lambda: ep.get(buffer, region.key)),
            ("no region with this key", lambda: ep.atomic(region.key, "sum", one)),
            ("no region with this key", lambda: ep.put(b"x", b"")),
        ]
    ):
        with pytest.raises(AccessError, match=text):
            await attempt()
    assert not memory.any() and buffer.all()
    assert await ep.atomic(read_only, "read", one) == 0


async def test_bad_arguments_raise_at_the_call(pair):
    ep, owner = pair.client, pair.server.worker
    for error, attempt in [
        (TypeError, lambda: ep.put("text", b"key")),
        (TypeError, lambda: ep.put(b"x", "key")),
        (ValueError, lambda: ep.put(b"x", b"key", -1)),
        (TypeError, lambda: ep.get(b"read-only", b"key")),
        (TypeError, lambda: owner.expose([1, 2])),
        (TypeError, lambda: owner.expose(np.zeros(2, object))),
        (TypeError, lambda: owner.expose(b"read-only")),
        (ValueError, lambda: owner.expose(aiocomm.zeros(8)[::2])),
    ]:
        with pytest.raises(error):
            attempt()


async def test_a_key_with_any_bit_wrong_is_refused_and_disturbs_nothing(transport):
    body = """
        arrays = [filled(size, 7) for size in (200, 200, 1 << 16)]
        await ep.send([worker.expose(array).key for array in arrays[::2]])
        await ep.recv()
        await ep.send(all((array == 7).all() for array in arrays))
        await ep.wait_closed()
    """
    async with connected_process(body, transport) as (_, ep):
        keys = await ep.recv()
        for key in keys:
            wrong = [int.from_bytes(key) ^ 1 << bit for bit in range(8 * len(key))]
            for put in [ep.put(b"x", number.to_bytes(len(key))) for number in wrong]:
                with pytest.raises(AccessError):
                    await put
        assert [await ep.atomic(key, "read", np.uint8(0), 199) for key in keys] == [7, 7]
        await ep.send("check")
        assert await ep.recv()


async def test_a_key_works_only_at_the_worker_that_made_it(pair):
    key = pair.client.worker.expose(aiocomm.zeros(1)).key
    with pytest.raises(AccessError):
        await pair.client.put(b"x", key)


async def test_a_revoked_region_is_let_go():
    async with endpoint_pair() as (client, server):
        for _ in range(3):
            with server.worker.expose(filled(33 * MIB, 1)) as region:
                await client.put(b"x", region.key)
            assert slab_bytes() < 34 * MIB
        await client.close()
        heap.release_spares()
        assert slab_bytes() == 0


async def test_direct_operations_need_nothing_from_the_owner_even_the_first():
    body = """
        memory = aiocomm.zeros(1 << 20, "i8")
        await ep.send(worker.expose(memory).key)
        input()
        print(memory[0], memory[-1])
    """
    async with connected_process(body) as (process, ep):
        key, buffer = await ep.recv(), np.empty(2, "i8")
        await ep.put(np.arange(1 << 20), key)
        assert await ep.atomic(key, "sum", 5) == 0
        ep.atomic_nowait(key, "sum", 1, complete="delivered")
        await ep.get(buffer, key)
        await ep.flush()
        process.tell()
        assert buffer.tolist() == [6, 1] and await process.line() == f"6 {(1 << 20) - 1}"


async def test_the_emulated_reports_tell_the_truth(transport):
    body = """
        await ep.send(worker.expose(aiocomm.zeros(1024)).key)
        await ep.wait_closed()
    """
    async with connected_process(body, transport) as (_, ep):
        key = await ep.recv()
        await ep.get(bytearray(8192), key)  # On a fabric, the first asks for the provider's key.
        for name, attempt in [
            ("emulated_read", lambda: ep.get(bytearray(8192), key)),
            ("emulated_write", lambda: ep.put(bytes(8192), key)),
            ("emulated_atomics", lambda: ep.atomic(key, "sum", 1)),
        ]:
            before = ep.statistics().messages_sent
            await attempt()
            asked_the_owner = ep.statistics().messages_sent > before
            expected = transport == "tcp" or (transport, name) == ("ofi", "emulated_atomics")
            assert ep.get_option(name) == asked_the_owner == expected


async def test_flush_means_landed(ends, zeros):
    ep, owner = ends
    memory = zeros(NOISE.size + 8, "u1")
    key = owner.expose(memory).key
    for flush in ep.flush, ep.worker.flush:
        memory[:] = 0
        ep.put(NOISE, key, 8).release()
        for _ in range(50):
            ep.atomic_nowait(key, "sum", np.uint8(1))
        await flush()
        assert memory[0] == 50 and np.array_equal(memory[8:], NOISE)


async def test_flush_raises_for_a_released_put_that_did_not_land(pair, caplog):
    pair.client.put(b"x", b"wrong").release()
    with pytest.raises(AccessError):
        await pair.client.flush()
    await pair.client.flush()
    assert "a put that nobody awaited failed" in caplog.text


async def test_operations_take_effect_in_call_order(ends, zeros):
    ep, owner = ends
    key = owner.expose(zeros(NOISE.size, "u1")).key
    before, after, last = np.empty_like(NOISE), np.empty(1, "u1"), NOISE.size - 1
    requests = [
        ep.put(NOISE, key),
        ep.get(before, key),
        ep.put(b"\5", key, last),
        ep.atomic(key, "sum", np.uint8(1), last),
        ep.get(after, key, last),
    ]
    for request in reversed(requests):
        await request
    assert np.array_equal(before, NOISE) and after[0] == 6


async def test_a_direct_operation_does_not_overtake_an_emulated_one():
    async with endpoint_pair() as (client, server):
        data, flag = np.zeros(1, "u1"), aiocomm.zeros(1, "u1")
        data_key, flag_key = (server.worker.expose(array).key for array in (data, flag))
        await client.put(b"\0", flag_key)
        requests = [client.put(b"\1", data_key), client.put(b"\1", flag_key)]
        while not flag[0]:
            await turns(1)
        assert data[0]
        await asyncio.gather(*requests)


async def test_cancelling_at_any_moment_gives_the_buffer_back(ends, zeros):
    ep, owner = ends
    memory = zeros(NOISE.size, "u1")
    key = owner.expose(memory).key
    for moment in 0, 1, 2, 4, 9:
        source, target = NOISE.copy(), np.empty_like(NOISE)
        requests = [ep.put(source, key), ep.get(target, key)]
        await turns(moment)
        for request in requests[:: 1 if moment % 2 else -1]:
            request.cancel()
            request.release()
        source[:] = target[:] = 0
        await ep.flush()
        landed = memory.copy()
        await ep.get(bytearray(1), key)
        assert np.array_equal(memory, landed), "something landed after the flush"
        assert not target.any() and not ((memory != NOISE) & (memory != 0)).any()


async def test_close_finishes_what_is_under_way_and_refuses_more_at_once(ends, zeros):
    ep, owner = ends
    memory, buffer = zeros(NOISE.size, "u1"), np.empty_like(NOISE)
    key = owner.expose(memory).key
    requests, receive = [ep.put(NOISE, key), ep.get(buffer, key)], ep.recv()
    closing = ep.close()
    closing.send(None)  # as far as its first wait, with no turn of the loop
    assert ep.closed and receive.done()
    for attempt in receive.result, ep.recv, ep.flush, lambda: ep.put(b"x", key):
        with pytest.raises(EndpointClosedError):
            attempt()
    closing.close()
    await ep.close()
    await asyncio.gather(*requests)
    assert np.array_equal(buffer, NOISE)


@pytest.mark.parametrize("ending", ["discard", "abort", "kill", "close"])
@pytest.mark.sampled("uvloop-shm")
async def test_every_ending_fails_the_operations_that_wait_for_the_owner(transport, ending, caplog):
    body = """
        await ep.send(worker.expose(np.zeros(6 << 20, "u1")).key)
        input()
    """
    async with connected_process(body, transport) as (process, ep):
        key, purged = await ep.recv(), []
        requests = [ep.put(NOISE, key), ep.get(bytearray(1), key), ep.atomic(key, "sum", 1)]
        if ending == "discard":
            ep.discard(purged.append).release()
        elif ending == "close":
            ep._start_closing(0.02)
            with pytest.raises(TimeoutError):
                await ep.close()
        else:
            (ep.abort if ending == "abort" else process.kill)()
        for request in requests:
            with pytest.raises((ConnectionError, aiocomm.DiscardedError)):
                await request
        assert not purged and not caplog.records


async def test_a_dead_owner_fails_direct_operations():
    body = """
        await ep.send(worker.expose(aiocomm.zeros(1)).key)
        input()
    """
    async with connected_process(body) as (process, ep):
        key = await ep.recv()
        await ep.put(b"x", key)
        process.kill()
        with pytest.raises(aiocomm.PeerFailedError):
            while True:
                await ep.put(b"x", key)


async def test_accesses_are_cut_to_fit_max_message_bytes():
    async with endpoint_pair("tcp", max_message_bytes="2KiB") as (client, server):
        key = server.worker.expose(memory := np.zeros(10_000, "u1")).key
        await client.put(NOISE[:10_000], key)
        ones = np.ones(10_000, "u1")
        old = await client.atomic(key, "cswap", ones, compare=NOISE[:10_000])
        assert np.array_equal(old, NOISE[:10_000]) and np.array_equal(memory, ones)


async def test_a_worker_without_the_capability_raises_at_the_call(transport):
    async with endpoint_pair(transport, capabilities={"messages"}) as (client, server):
        for attempt in [
            lambda: client.put(b"x", b"key"),
            lambda: client.get(bytearray(1), b"key"),
            lambda: client.atomic(b"key", "sum", 1),
            lambda: client.atomic_nowait(b"key", "sum", 1),
            lambda: server.worker.expose(bytearray(1)),
        ]:
            with pytest.raises(NotSupportedError, match="capability"):
                attempt()


async def test_a_peer_without_the_capability_refuses_only_that(route, zeros):
    shm = route != "tcp"
    async with (
        aiocomm.Worker(capabilities={"rma"}) as owner,
        aiocomm.Worker(shared_memory=shm) as w,
    ):
        key = owner.expose(memory := zeros(1, "i8")).key
        ep = w.endpoint(await owner.listen())
        early = ep.atomic(key, "sum", 1)
        await ep.put(np.int64(5), key)
        with pytest.raises(NotSupportedError, match="atomics"):
            await early
        with pytest.raises(NotSupportedError, match="atomics"):
            ep.atomic_nowait(key, "sum", 1, complete="delivered")
        assert memory[0] == 5


async def test_other_threads_may_use_remote_memory(route, zeros):
    transport = "tcp" if route == "tcp" else "shm"
    async with endpoint_pair(transport, thread_mode="multi") as (client, server):
        memory = zeros(2, "i8")

        def use():
            with server.worker.expose(memory) as region:
                client.put(np.int64(7), region.key, 8).result(30)
                client.atomic_nowait(region.key, "sum", 1)
                client.atomic(region.key, "sum", 1).result(30)

        await asyncio.gather(*(asyncio.to_thread(use) for _ in range(4)))
        assert memory.tolist() == [8, 7]


async def test_the_owner_checks_every_chunk_that_it_is_sent(pair):
    memory = np.zeros(24, "u1")
    key = pair.server.worker.expose(memory[8:16]).key
    for chunk in [
        ("put", key, 0, 1, 0, bytes(range(1, 17))),
        ("put", key, 0, 8, -8, b"x"),
        ("put", key, 0, 8, 8, b"x"),
        ("get", key, 0, 1, 0, 16),
        ("atomic", key, 0, 8, 8, "sum", 1, None),
        ("atomic", key, 0, 4, 1, "sum", np.int32(1), None),
        ("put", [], None, None, None),
    ]:
        with contextlib.suppress(aiocomm.RemoteError):
            assert isinstance(await pair.client.call("aiocomm.memory", *chunk), str)
    await until(lambda: not pair.server.statistics().unread_messages)
    assert not memory.any()


@pytest.mark.parametrize("size", [1, MIB])
async def test_messages_that_come_during_a_close_do_not_hold_up_its_puts(transport, size):
    async with endpoint_pair(transport, max_unread_messages=16, close_timeout=60) as (ep, peer):
        memory = np.zeros_like(NOISE)
        put = ep.put(NOISE, peer.worker.expose(memory).key)
        sends = [peer.send(NOISE[:size]) for _ in range(100)]
        await ep.close()
        await put
        assert np.array_equal(memory, NOISE)
        await asyncio.gather(*sends, return_exceptions=True)


@pytest.mark.parametrize("is_sent_first", [False, True])
async def test_two_sides_that_close_wait_for_neither_a_put_nor_a_message(transport, is_sent_first):
    options = {"max_unread_bytes": "4KiB", "close_timeout": 30}
    async with endpoint_pair(transport, **options) as (ep, peer):
        key = peer.worker.expose(np.zeros_like(NOISE)).key
        send = peer.send(NOISE)
        if is_sent_first:
            await until(ep.probe)
        put = ep.put(NOISE, key)
        await asyncio.gather(ep.close(), peer.close())
        with pytest.raises(aiocomm.EndpointClosedError):
            await send
        # A provider may have done the put by then, without the peer.
        [outcome] = await asyncio.gather(put, return_exceptions=True)
        assert isinstance(outcome, aiocomm.EndpointClosedError) or (transport, outcome) == (
            "ofi",
            None,
        )
