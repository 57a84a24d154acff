"""Peers that are real processes: they die, fork, block and exit."""

import asyncio
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aiocomm import EndpointClosedError, PeerFailedError
from tests.support import peer_process, turns, until


async def test_a_killed_peer_fails_whatever_waits_on_it_and_leaves_no_file(worker, other):
    body = """
        ep = await aiocomm.Worker().connect(address)
        await ep.send("last words")
        print("blocked")
        input()
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        await peer.line()
        server, bystander = await worker.accept(), await other.connect(worker.address)
        waiting = [server.recv(1), server.send(bytes(32 << 20)), server.flush()]
        from_anyone = worker.recv(2)
        # Its memory has no name that could outlive it.
        maps = Path(f"/proc/{peer.pid}/maps").read_text().splitlines()
        shared = [line for line in maps if " rw-s " in line and "[io_uring]" not in line]
        shared = [line for line in shared if "/aiocomm-ofi-" not in line]  # libfabric's has one
        assert all(line.endswith("/memfd:aiocomm (deleted)") for line in shared)
        assert bool(shared) == (server.transport == "shm")
        peer.kill()
        for request in waiting:
            with pytest.raises(PeerFailedError, match=r"127\.0\.0\.1:\d+ failed"):
                await request
    assert await server.recv() == "last words"
    with pytest.raises(PeerFailedError):
        await server.send("after")
    await bystander.send("unharmed", 2)
    assert await from_anyone == "unharmed"


async def test_a_peer_that_dies_with_input_unread_is_noticed_after_its_messages(worker):
    # That resets the connection, which uvloop reports only once.
    body = """
        ep = await aiocomm.Worker(spin=0).connect(address)
        await asyncio.sleep(0.01)
        print("asleep")
        input()
        for number in range(5):
            ep.send_nowait(bytes(1000))
        os._exit(0)
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        await peer.line()
        server = await worker.accept()
        await server.send("unread")
        await asyncio.sleep(0.01)
        peer.tell()
        peer.block_until_exit()
        await server.wait_closed()
    assert server.statistics().unread_messages == 5


async def test_a_blocked_reader_gets_everything_from_a_peer_that_closed_and_exited(worker):
    body = """
        async with aiocomm.Worker() as worker:
            ep = await worker.connect(address)
            print("connected")
            input()
            for number in range(1000):
                await ep.send(number)
            await ep.close()
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        await peer.line()
        server = await worker.accept()
        peer.tell()
        assert peer.block_until_exit() == 0
    # Writing to the closed connection must not destroy what has arrived.
    replies = [server.send(b"anyone there?") for _ in range(3)]
    assert [await server.recv() for _ in range(1000)] == list(range(1000))
    with pytest.raises(EndpointClosedError):
        await server.recv()
    await asyncio.gather(*replies, return_exceptions=True)


@pytest.mark.parametrize("spin", [0, "200us"])
@pytest.mark.sampled("asyncio-shm-200us", "uvloop-tcp-0")
async def test_heavy_two_way_traffic_never_stalls(transport, spin):
    traffic = """
        import random

        async def stream(tag):
            sizes = random.Random(tag)
            for _ in range(300):
                burst = sizes.choices([0, 40, 3000, 70_000, 900_000], [9, 9, 9, 3, 1], k=tag)
                sends = [ep.send(bytes(size), tag) for size in burst]
                assert [len(await ep.recv(tag)) for _ in burst] == burst
                for send in sends:
                    await send

        await asyncio.gather(stream(1), stream(2), stream(5))
        for number in range(2000):  # alone, so that nothing else makes up for a lost wake-up
            await ep.send(number)
            assert await ep.recv() == number
        await worker.close()
    """
    start = """
        worker = aiocomm.Worker(spin=spin, shared_memory=shm, max_unread_bytes="1MiB")
        if address:
            ep = await worker.connect(address)
        else:
            print(await worker.listen())
            ep = await worker.accept()
    """
    constants = {"spin": spin, "shm": transport == "shm"}
    async with peer_process(start + traffic, address=None, **constants) as first:
        address = await first.line()
        async with peer_process(start + traffic, address=address, **constants) as second:
            assert [await first.wait(), await second.wait()] == [0, 0]


async def test_waiting_on_a_blocked_peer_sleeps_until_it_reads(worker):
    body = """
        async with aiocomm.Worker() as worker:
            ep = await worker.connect(address)
            print("blocked")
            input()
            print(sum([len(data) async for data in ep]))
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        await peer.line()
        server = await worker.accept()
        sends = [server.send(bytes(50_000)) for _ in range(400)]
        closing = asyncio.create_task(server.close())
        await turns()
        before = time.thread_time()
        await asyncio.sleep(0.2)
        assert time.thread_time() - before < 0.05
        assert not closing.done()
        peer.tell()
        await asyncio.gather(closing, *sends)
        assert await peer.line() == str(400 * 50_000)


async def test_a_forked_child_is_refused_and_disturbs_nothing(worker):
    body = """
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        worker = aiocomm.Worker()
        ep = await worker.connect(address)
        receive = ep.recv()
        if os.fork() == 0:
            refused = 0
            calls = [lambda: ep.send("child"), ep.recv, ep.abort, ep.discard, worker.flush,
                     receive.cancel, lambda: worker.endpoint(address),
                     lambda: ep.close().send(None),
                     lambda: worker.close().send(None), lambda: worker.listen().send(None)]
            for call in calls:
                try:
                    call()
                except aiocomm.StateError:
                    refused += 1
            print(refused == len(calls))
            del worker, ep, receive, calls, call
            gc.collect()
            sys.stdin.read()  # it outlives its parent, until the test closes the pipe
            os._exit(0)
        await ep.send(await receive)
        await ep.recv()
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        assert await peer.line() == "True"
        server = await worker.accept()
        await server.send("echo")
        assert await server.recv() == "echo"
        peer.kill()
        with pytest.raises(PeerFailedError):
            await server.recv()


async def test_a_loop_that_ends_with_an_open_worker_neither_hangs_nor_crashes(worker, capfd):
    body = """
        global worker, kept
        worker = aiocomm.Worker()
        await worker.listen()
        ep = await worker.connect(address)
        kept = [ep.recv(), ep.send(bytes(80 << 20)), worker.flush()]
        kept += [worker.endpoint(worker.address)]
        kept += [asyncio.create_task(worker.accept()), asyncio.create_task(ep.close())]
        await asyncio.sleep(0)
    """
    async with peer_process(body, address=str(worker.address)) as peer:
        server = await worker.accept()
        assert await peer.wait() == 0
        await server.wait_closed()
    assert capfd.readouterr().err == ""


async def test_ctrl_c_aborts_a_worker_that_is_waiting(worker):
    body = """
        sys.stderr = sys.stdout
        async with aiocomm.Worker(close_timeout=None) as worker:
            ep = await worker.connect(address)
            print("waiting")
            await ep.recv()
    """
    restore_sigint = ["env", "--default-signal=INT"]
    async with peer_process(body, prefix=restore_sigint, address=str(worker.address)) as peer:
        await peer.line()
        server = await worker.accept()
        peer.kill(signal.SIGINT)
        assert await peer.wait() == -signal.SIGINT
        await until(lambda: server.closed)


def test_importing_starts_no_thread_and_installs_nothing():
    program = """if True:
        import asyncio, logging, signal, threading
        state = lambda: (
            threading.active_count(), type(asyncio.get_event_loop_policy()),
            logging.root.handlers[:], [signal.getsignal(each) for each in signal.valid_signals()],
        )
        before = state()
        import aiocomm, aiocomm.testing
        aiocomm.Worker()
        assert state() == before
    """
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
