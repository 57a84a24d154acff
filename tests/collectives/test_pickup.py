"""In a large exchange over shared memory, the receiver has the kernel copy the data once."""

import numpy as np
import pytest

from aiocomm import PeerFailedError
from tests.collectives.seccomp import REFUSE, filter_reads, may_read
from tests.collectives.worlds import world_with_processes
from tests.support import turns

COUNT = 400_001

# This test's process reads its child, which ptrace's usual rules allow.
SENDER = """
import numpy as np
def picked_up():
    return comm.endpoint(0)._link.outgoing_pickup.bytes_picked_up
x, out = np.arange({count}), np.empty({count}, int)
"""


def sender(body, count=COUNT):
    return {1: SENDER.format(count=count) + body}


def shifted_buffer(count, attempt):
    """No pickup is made into a buffer that lies just past its source within a page."""
    return np.zeros(count + 64, int)[attempt % 4 * 16 :][:count]


@pytest.mark.parametrize("count", [COUNT, 1_300_003])
async def test_an_exchange_is_picked_up_and_arrives_whole(count):
    body = """
while await comm.recv(0, 1):
    await comm.sendrecv(x, 0, 0, out=out)
    await comm.send([picked_up(), bool((out == -x).all())], 0, 1)
"""
    async with world_with_processes(2, sender(body, count)) as (comm, other):
        if not may_read(other.pid):
            pytest.skip("the kernel does not let a process read its child here")
        x = np.arange(count)
        # A receiver that is held up for a few milliseconds gets that one through the ring.
        for attempt in range(500):
            receive = comm.recv_into(out := shifted_buffer(count, attempt), 1)
            await comm.send(True, 1, 1)
            await receive
            await comm.send(-x, 1)
            assert (out == x).all()
            picked_up, is_right = await comm.recv(1, 1)
            assert is_right
            if picked_up:
                break
        assert picked_up


async def test_exchanges_of_every_kind_and_layout_arrive_whole():
    body = """
for data in x, x[::2], x.reshape(1, -1), x.tobytes(), {"a": x, "b": x[:200_000]}, x, x:
    await comm.sendrecv(data, 0, 0)
await asyncio.to_thread(input)
"""
    async with world_with_processes(2, sender(body)) as (comm, _):
        x = np.arange(COUNT)
        for expected in x, x[::2], x.reshape(1, -1):
            assert np.array_equal(await comm.sendrecv(x, 1, 1), expected)
        assert await comm.sendrecv(x, 1, 1) == x.tobytes()
        found = await comm.sendrecv(x, 1, 1)
        assert np.array_equal(found["a"], x)
        assert np.array_equal(found["b"], x[:200_000])
        for out in np.zeros((COUNT, 2), int)[:, 0], np.zeros(COUNT, ">i8"):
            assert np.array_equal(await comm.sendrecv(x, 1, 1, out=out), x)


async def test_a_receiver_that_may_not_read_its_peer_gets_the_data_through_the_ring():
    body = f"""
{filter_reads(REFUSE)}
for _ in range(3):
    print((await comm.sendrecv(x, 0, 0, out=out) == -x).all())
"""
    async with world_with_processes(2, sender(body)) as (comm, other):
        for _ in range(3):
            assert np.array_equal(await comm.sendrecv(-np.arange(COUNT), 1, 1), np.arange(COUNT))
            assert await other.line() == "True"


async def test_an_exchange_does_not_wait_for_a_peer_whose_loop_is_blocked():
    body = """
await comm.send(x, 0, complete="matched")
print("blocked")
input()
print((await comm.recv(0) == -x).all())
"""
    count = 150_000  # The ring has room for it.
    async with world_with_processes(3, sender(body, count) | {2: "input()"}) as (comm, other, _):
        await comm.recv(1)
        await other.line()
        x = -np.arange(count)
        exchange = comm.sendrecv(x, 1, 0)
        await comm.send("from itself", 0)
        assert await exchange == "from itself"
        x[:] = 0
        other.tell()
        assert await other.line() == "True"


async def test_data_overwritten_after_a_cancellation_never_arrives():
    body = """
for round in range(60):
    await comm.recv(0, 1)
    x[:] = round
    exchange = comm.sendrecv(x, 0, 0, out=out)
    deadline = time.perf_counter() + round * 20e-6
    while time.perf_counter() < deadline:
        pass
    exchange.cancel()
    x[:] = -1
    await comm.send(x[:0], 0)
await asyncio.to_thread(input)
"""
    async with world_with_processes(2, sender(body)) as (comm, _):
        for number in range(60):
            receive = comm.recv_into(buffer := shifted_buffer(COUNT, number), 1)
            await comm.send(None, 1, 1)
            if (await receive).nbytes:
                assert (buffer == number).all()
                assert len(await comm.recv(1)) == 0
            assert -1 not in buffer


async def test_a_sender_that_dies_with_a_pickup_out_is_an_error():
    body = """
await comm.recv(0, 1)
exchange = comm.sendrecv(x, 0, 0, out=out)
print("offered")
input()
"""
    async with world_with_processes(2, sender(body)) as (comm, other):
        await comm.send(None, 1, 1)
        await other.line()
        await turns()
        other.kill()
        other.block_until_exit()
        with pytest.raises(PeerFailedError, match="rank 1"):
            await comm.recv(1)
