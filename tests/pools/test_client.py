"""A client of several servers, which come and go."""

import asyncio
import collections
import contextlib
import itertools
import socket

import numpy as np
import pytest

import aiocomm
from tests.support import certificates, peer_process, turns, until


class Server:
    """A worker that can be closed and started again at the same address."""

    def __init__(self, label, options):
        self.label, self.options, self.port = label, options, 0
        self.runs = collections.Counter()
        self.released = asyncio.Event()

    async def start(self):
        self.worker = aiocomm.Worker(**self.options)
        for handler in self.name, self.hold, self.count, self.add_up, self.mark:
            self.worker.register(handler.__name__, handler)
        self.worker.register("limited", self.work, concurrency=2)
        self.news = self.worker.topic("news")
        self.address = await self.worker.listen(port=self.port)
        self.port = self.address.port

    def name(self):
        return self.label

    def mark(self, key, payload):
        self.runs[key] += 1
        return key

    async def work(self, key, payload):
        await asyncio.sleep(0.001)
        return self.mark(key, payload)

    async def hold(self):
        self.runs["hold"] += 1
        await self.released.wait()
        return self.label

    async def count(self, limit=None):
        for number in itertools.islice(itertools.count(), limit):
            yield number

    async def add_up(self, numbers):
        return sum([number async for number in numbers])


@contextlib.asynccontextmanager
async def running(count, **options):
    servers = [Server(label, options) for label in "abc"[:count]]
    try:
        for server in servers:
            await server.start()
        yield servers
    finally:
        for server in servers:
            server.released.set()
            await server.worker.close()


def client_of(servers, **options):
    return aiocomm.Client([server.address for server in servers], **options)


async def numbers():
    for number in range(10):
        yield number


async def test_calls_go_to_the_least_busy_server():
    async with running(3) as servers, client_of(servers) as client:
        assert sorted([await client.call("name") for _ in range(6)]) == list("aabbcc")
        assert await client.broadcast("name") == ["a", "b", "c"]
        held = client.call("hold")
        async with client.stream("count"):
            assert len({await client.call("name") for _ in range(6)}) == 1
        held.cancel()
        assert len({await client.call("name") for _ in range(6)}) == 3
        with pytest.raises(aiocomm.RemoteError, match="no handler"):
            await client.call("missing")
        with pytest.raises(TypeError, match="object"):
            await client.call("name", object())


@pytest.mark.parametrize("security", ["shm", "token", "tls"])
async def test_a_rolling_restart_fails_no_call_and_repeats_none(security, tmp_path):
    options = {"shared_memory": security == "shm"}
    options |= {"token": "secret"} if security == "token" else {}
    options |= {"tls": certificates(tmp_path)()} if security == "tls" else {}
    keys, is_restarting = itertools.count(), True

    async def keep_calling(name, payload):
        while is_restarting:
            key = next(keys)
            assert await client.call(name, key, payload) == key

    async def keep_streaming():
        while is_restarting:
            assert [number async for number in client.stream("count", 3)] == [0, 1, 2]
            assert await client.call("add_up", numbers()) == 45

    async with (
        running(2, **options) as servers,
        client_of(servers, **options) as client,
        asyncio.TaskGroup() as group,
    ):
        for name, payload in itertools.product(["mark", "limited"] * 3, [0, np.ones(300_000)]):
            group.create_task(keep_calling(name, payload))
        group.create_task(keep_streaming())
        for server in servers * 4:
            served = server.runs.total()
            await until(lambda: server.runs.total() > served)  # noqa: B023
            await server.worker.close()
            await server.start()
        is_restarting = False
    assert servers[0].runs + servers[1].runs == collections.Counter(range(next(keys)))


async def test_a_call_that_may_have_run_is_not_repeated(transport):
    options = {"shared_memory": transport == "shm"}
    async with running(2, **options) as servers, client_of(servers, **options) as client:
        for end in "abort", "close":
            await client.broadcast("name")
            held = client.call("hold")
            await until(lambda: any(server.runs for server in servers))
            [server] = [server for server in servers if server.runs]
            endpoint = await server.worker.accept()
            endpoint.abort() if end == "abort" else await endpoint.close()
            with pytest.raises(aiocomm.PeerFailedError, match=str(server.port)):
                await held
            await client.broadcast("name")
            assert (servers[0].runs + servers[1].runs)["hold"] == 1
            server.runs.clear()


KILLED_SERVER = """
    async with aiocomm.Worker() as worker:
        async def items():
            yield 1
            await asyncio.Future()
        worker.register("items", items)
        worker.register("hang", asyncio.Future)
        worker.register("ping", lambda: "pong")
        worker.topic("news")
        print(await worker.listen(port=PORT))
        await asyncio.Future()
"""


async def test_a_killed_server_fails_what_it_had_and_is_used_again_once_it_is_back():
    async with peer_process(KILLED_SERVER, PORT=0) as first:
        address = aiocomm.Address.parse(await first.line())
        async with aiocomm.Client(address) as client, client.subscribe("news") as news:
            call, items = client.call("hang"), client.stream("items")
            assert await anext(items) == 1
            first.kill()
            for lost in call, anext(items), anext(news):
                with pytest.raises(aiocomm.PeerFailedError):
                    await lost
            waiting, items = client.call("ping"), client.stream("items")
            async with peer_process(KILLED_SERVER, PORT=address.port), items:
                assert await waiting == "pong" and await anext(items) == 1


async def test_a_subscription_misses_nothing_and_ends_with_its_topic():
    async with running(1) as [server], client_of([server]) as client:
        async with client.subscribe("news", when_slow="skip") as news:
            await server.news.publish(1)
            server.news.close()
            assert [item async for item in news] == [1] and news.skipped == 0
        with pytest.raises(aiocomm.RemoteError, match="no topic"):
            await client.subscribe("other").__aenter__()


async def test_while_no_server_is_up_calls_wait_for_timeout(monkeypatch):
    monkeypatch.setattr("aiocomm.pools.client._START_SECONDS", 0.01)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with aiocomm.Client(unused.getsockname(), timeout=0.05) as client:
            for waiting in client.call("name"), client.broadcast("name"), anext(client.stream("a")):
                with pytest.raises(TimeoutError, match="could not reach"):
                    await waiting
        async with aiocomm.Client(unused.getsockname()) as client:
            cancelled, waiting = client.call("name"), asyncio.create_task(client.call("name"))
            assert cancelled.cancel()
            await turns()
        with pytest.raises(aiocomm.EndpointClosedError):
            await waiting
        with pytest.raises(aiocomm.StateError, match="closed"):
            client.call("name")


async def test_a_refused_token_is_reported_at_once():
    async with running(1, token="right") as strict, running(1, token="other") as friendly:
        with pytest.raises(aiocomm.AuthenticationError):
            await client_of(strict, token="other").start()
        async with client_of(strict + friendly, token="other") as client:
            assert await client.call("name") == "a"
            with pytest.raises(aiocomm.AuthenticationError):
                await client.broadcast("name")


def test_addresses_are_read_as_people_write_them():
    for given in "a:1, b:2,", ["a:1", ("b", 2)], (text for text in ["a:1", " b:2\n"]):
        assert repr(aiocomm.Client(given)) == "<Client of 2 servers, 0 up>"
    for given in [], "", ["a:0"], ["a:1", "a:1"], ["a"]:
        with pytest.raises(aiocomm.ConfigError):
            aiocomm.Client(given)
