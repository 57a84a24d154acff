import asyncio
import contextlib
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiocomm
from aiocomm.paramserver import SGD, Adam, ParameterClient, ParameterServer, applied, shard
from aiocomm.paramserver.connection import Connection
from aiocomm.testing import FaultProxy
from tests.paramserver.helpers import LARGE, assert_same, initialize, job, noise, servers
from tests.support import peer_process, until

# Forking spares each life the time that Python takes to start.
SUPERVISOR = """
    import threading, uvloop
    from aiocomm.paramserver import ParameterServer

    async def serve(port):
        async with ParameterServer(port=port, checkpoint_dir=DIRECTORY, **OPTIONS) as server:
            print(server.address.port)
            threading.Thread(target=die_when_told).start()
            await server.serve_forever()

    def die_when_told():
        sys.stdin.readline()
        os.kill(os.getpid(), 9)

    def supervise():
        while port := sys.stdin.readline():
            if os.fork() == 0:
                try:
                    uvloop.run(serve(int(port)))
                finally:
                    sys.excepthook(*sys.exc_info())
                    os._exit(1)
            print(os.wait()[1])

    await asyncio.to_thread(supervise)  # a fork must not be inside a running loop
"""


class Mortal:
    """A server in another process, which can be killed with SIGKILL and started again."""

    def __init__(self, supervisor):
        self._supervisor = supervisor
        self.address = ("127.0.0.1", 0)

    async def start(self):
        self._supervisor.tell(self.address[1])
        self.address = ("127.0.0.1", int(await self._supervisor.line()))

    async def restart(self):
        self._supervisor.tell()
        assert int(await self._supervisor.line()) == signal.SIGKILL
        await self.start()


@contextlib.asynccontextmanager
async def mortal(directory, **options):
    async with peer_process(SUPERVISOR, DIRECTORY=str(directory), OPTIONS=options) as supervisor:
        server = Mortal(supervisor)
        await server.start()
        yield server


@pytest.mark.exhaustive
@pytest.mark.timeout(300)
async def test_100_sigkills_at_random_moments_lose_no_finished_save(tmp_path):
    ones, sent, saved = np.ones(20_000), 0, 0
    has_saved = asyncio.Event()

    async def train(ps):
        nonlocal sent, saved
        while True:
            sent += 1
            await ps.send_grad("n", ones)
            [reached] = await ps.get_param("n", [0])
            await ps.save()
            saved = reached
            has_saved.set()

    async with mortal(tmp_path, checkpoint_interval=0.003) as server:
        async with ParameterClient([server.address]) as ps:
            await initialize(ps, SGD(lr=1, maximize=True), {"n": ones * 0})
        for kills in range(101):
            async with ParameterClient([server.address]) as ps:
                values = await ps.get_param("n")
                assert saved <= values.min() == values.max() <= sent
                if kills == 100:
                    break
                sent = values[0]
                has_saved.clear()
                training = asyncio.create_task(train(ps))
                if kills % 10 == 0:  # On a slow disk, no save would finish in the time below.
                    await has_saved.wait()
                await asyncio.sleep(random.uniform(0, 0.02))
                training.cancel()  # the server goes on with what it was asked
                await server.restart()
                await asyncio.wait([training])
                assert training.cancelled()
    assert not list(tmp_path.glob("*.damaged"))


async def test_training_across_a_restart_equals_training_without_one(tmp_path):
    optimizer, first = Adam(lr=0.1, weight_decay=0.1, total_iters=30), {"w": noise(LARGE)}

    async def train(ps, steps):
        for step in steps:
            rows = np.random.default_rng(step).integers(LARGE[0], size=2000)
            await ps.send_grad("w", np.sin(await ps.get_param("w", rows)), rows)
        return await ps.get_param("w")

    async with job(optimizer, first) as ps:
        expected = await train(ps, range(20))
    async with (
        servers(1, checkpoint_dir=tmp_path / "a") as [steady],
        mortal(tmp_path / "b") as server,
        ParameterClient([steady, server.address]) as ps,
    ):
        await initialize(ps, optimizer, first)
        await server.restart()  # finish_init has saved
        await train(ps, range(10))
        await ps.save()
        _, result = await asyncio.gather(server.restart(), train_after_loss(ps, train))
    assert_same(result, expected)


async def train_after_loss(ps, train):
    await until(lambda: not ps._servers[1].is_up)
    return await train(ps, range(10, 20))


@pytest.mark.parametrize("restart", [False, True])
async def test_a_gradient_whose_reply_is_lost_is_applied_once(tmp_path, monkeypatch, restart):
    apply, has_applied = shard.Shard.apply, asyncio.Event()

    def apply_and_lose_the_reply(*args):
        clock = apply(*args)
        if not has_applied.is_set():
            proxy.stall()
            has_applied.set()
        return clock

    monkeypatch.setattr(shard.Shard, "apply", apply_and_lose_the_reply)
    async with contextlib.AsyncExitStack() as lives:
        server = ParameterServer(checkpoint_dir=tmp_path, close_timeout=0.05)
        await lives.enter_async_context(server)
        async with (
            FaultProxy(server.address) as proxy,
            ParameterClient([proxy.address], shared_memory=False) as ps,
        ):
            await initialize(ps, SGD(lr=1), {"w": np.zeros(1)})
            sending = asyncio.gather(*(ps.send_grad("w", np.ones(1)) for _ in range(3)))
            await has_applied.wait()
            if restart:
                await lives.aclose()
                successor = ParameterServer(port=server.address.port, checkpoint_dir=tmp_path)
                await lives.enter_async_context(successor)
            proxy.cut()
            proxy.resume()
            await sending
            assert await ps.get_param("w") == -3


def test_the_record_of_clients_is_bounded_and_only_a_forgotten_one_cannot_retry():
    record, most = applied.AppliedGradients(), applied.MAX_CLIENTS_REMEMBERED
    for client in range(most + 1):
        record.add(client, 1, 2)
    restored = applied.AppliedGradients(record.pairs(), record.clock)
    for each in (record, restored):
        assert len(each.pairs()) == most
        assert each.includes(1, 1, True, None)
        assert not each.includes(most + 1, 1, True, record.clock - 100)
        for sent_after in (None, 0):
            with pytest.raises(aiocomm.StateError, match="cannot tell"):
                each.includes(0, 1, True, sent_after)


@pytest.mark.parametrize("lost", ["before the gradient", "with the gradient"])
async def test_a_first_gradient_is_taken_by_a_server_that_has_forgotten_others(
    tmp_path, monkeypatch, lost
):
    monkeypatch.setattr(applied, "MAX_CLIENTS_REMEMBERED", 2)
    one, read_clock = np.ones(1), Connection.read_clock

    async def read_clock_and_lose_the_gradient(connection):
        await read_clock(connection)
        proxy.stall()

    async with contextlib.AsyncExitStack() as lives:
        server = ParameterServer(checkpoint_dir=tmp_path, close_timeout=0.05)
        await lives.enter_async_context(server)
        async with (
            FaultProxy(server.address) as proxy,
            ParameterClient([proxy.address], shared_memory=False) as new,
        ):
            await initialize(new, SGD(lr=1), {"w": np.zeros(1)})
            for _ in range(5):
                async with ParameterClient([server.address]) as other:
                    await other.send_grad("w", one)
            if lost == "with the gradient":
                monkeypatch.setattr(Connection, "read_clock", read_clock_and_lose_the_gradient)
                sending = asyncio.create_task(new.send_grad("w", one))
                await until(lambda: new._pusher._updates_sent)
            else:
                sending = new.send_grad("w", one)
            await lives.aclose()
            async with ParameterServer(port=server.address.port, checkpoint_dir=tmp_path):
                proxy.cut()
                proxy.resume()
                await sending
                assert await new.get_param("w") == -6


async def test_a_server_that_comes_back_empty_is_reported():
    server = await ParameterServer().__aenter__()
    async with ParameterClient([server.address]) as ps:
        await initialize(ps, SGD(), {"w": np.zeros(1)})
        await server.__aexit__(None, None, None)
        async with ParameterServer(port=server.address.port):
            with pytest.raises(aiocomm.MismatchError, match="without its checkpoints"):
                await ps.get_param("w")


async def test_the_command_serves_and_saves_when_it_is_stopped(tmp_path):
    body = "os.execv(sys.executable, [sys.executable, '-m', 'aiocomm', 'paramserver', FLAG])"
    async with peer_process(body, FLAG=f"--checkpoint-dir={tmp_path}") as command:
        async with ParameterClient([(await command.line()).removeprefix("listening on ")]) as ps:
            await initialize(ps, SGD(lr=1), {"w": np.zeros(1)})
            await ps.send_grad("w", np.ones(1))
        command.kill(signal.SIGTERM)
        assert await command.wait() == 0
    async with servers(1, checkpoint_dir=tmp_path) as listed, ParameterClient(listed) as ps:
        assert await ps.get_param("w") == -1


@pytest.mark.exhaustive
def test_the_example_learns_across_a_killed_server_and_a_reshard():
    example = Path(__file__).parents[2] / "examples" / "embeddings.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "resumed from" in done.stderr
    before, after = re.findall(r"error on \w+ servers: (\S+)", done.stdout)
    assert before == after
    assert float(re.search(r"at the end: (\S+)", done.stdout)[1]) < 0.12
