"""An episode of processes that keep connecting to each other, while some die and others come."""

import asyncio
import contextlib
import functools
import itertools
import json
import signal

import numpy as np

import aiocomm
from aiocomm.testing import FaultProxy
from tests.abuse.soak import hosts, ledger
from tests.abuse.soak.actor import noise
from tests.abuse.soak.conversation import ENDINGS, REGION_BYTES, Conversation
from tests.support import certificates

_NODES = 3
_DIALLERS = 2
_GREETING = 100


def direct(cast):
    tls = certificates(cast.folder)() if cast.seed % 4 == 3 and not hosts.are_used() else None
    for _ in range(_NODES):
        cast.start(play, tls)
    cast.wait_for_all("address")
    for _ in cast.moments():
        luck = cast.random.random()
        # The first process is spared, so that it meets every fault and is then checked for leaks.
        victim = cast.random.choice(list(cast.living)[1:])
        if luck < 0.1 and victim in cast.said("address"):
            (cast.folder / f"{victim}.address").unlink()
            if luck < 0.07:
                cast.kill(victim)
            else:
                cast.signal(victim, signal.SIGTERM)
                del cast.living[victim]
            cast.start(play, tls)
        elif luck > 0.7:
            cast.stop_one()
    cast.wait_for_all("idle")
    cast.announce("leave")
    cast.finish()
    for path in cast.folder.glob("*.ledger"):
        if path.stat().st_size == 0:
            continue  # its maker was killed
        cast.counts["connections"] += 1
        sides = ledger.load(path)
        for finding in ledger.audit(sides, cast.killed):
            cast.faults.append(f"connection {path.stem}: {finding}; {ledger.describe(sides)}")


async def play(actor, tls):
    # A node that leaves on SIGTERM has requests in hand. The others count theirs.
    options = {"tls": tls, "ignore_request_leak": True}
    both = aiocomm.Worker(**options, **actor.options())
    tcp_only = aiocomm.Worker(shared_memory=False, **options, **actor.options())
    await Node(actor, [both, tcp_only]).run()


class Node:
    def __init__(self, actor, workers):
        self.actor = actor
        self.random = actor.random
        self.workers = workers
        self.keys = itertools.count(actor.number << 20)
        self.calls_run = set()
        self.is_leaving = False

    async def run(self):
        loop, first = asyncio.get_running_loop(), self.workers[0]
        async with asyncio.TaskGroup() as self.tasks, first, self.workers[1]:
            for worker in self.workers:
                worker.register("plain", self.answer)
                worker.register("async", self.answer_later)
                worker.register("bounded", self.answer_later, concurrency=1)
                worker.register("expose", self.expose)
            address = await first.listen(hosts.address_of(self.actor.number))
            self.tasks.create_task(first.serve(self.greet))
            loop.add_signal_handler(signal.SIGTERM, setattr, self, "is_leaving", True)
            self.actor.say("address", str(address))
            diallers = [self.tasks.create_task(self.keep_dialling()) for _ in range(_DIALLERS)]
            await self.until(lambda: all(dialler.done() for dialler in diallers))
            self.actor.say("idle")
            await self.until(lambda: self.actor.has_heard("leave"))
            await first.stop_listening()
            await self.until(lambda: not any(map(holds_anything, self.workers)))
        loop.remove_signal_handler(signal.SIGTERM)

    async def until(self, condition):
        """After SIGTERM nothing is waited for, so the workers close in the thick of it."""
        while not (self.is_leaving or condition()):
            await asyncio.sleep(0.02)

    async def keep_dialling(self):
        while not (self.is_leaving or self.actor.has_heard("over")):
            path = self.random.choice(list(self.actor.folder.glob("*.address")) or [None])
            try:
                address = json.loads(path.read_text())
            except (AttributeError, FileNotFoundError):
                await asyncio.sleep(0.01)
                continue
            key = next(self.keys)
            sides = ledger.create(self.ledger_path(key), self.actor.number, int(path.stem))
            with self.actor.reporting(f"connection {key}, dialled:"):
                async with self.way_to(address, sides) as way:
                    await self.dial(way, sides, key)

    @contextlib.asynccontextmanager
    async def way_to(self, address, sides):
        if self.random.random() < 0.75:
            yield address
            return
        sides[0]["broke_it"] = True
        self.actor.counts["cuts"] += 1
        async with FaultProxy(address) as proxy:
            proxy.split(self.random.choice([None, 4099]))
            proxy.cut_after(int(2 ** self.random.uniform(5, 22)))
            yield proxy.address

    async def dial(self, address, sides, key):
        if self.is_leaving:
            return
        endpoint = self.random.choice(self.workers).endpoint(address, timeout=2)
        try:
            await endpoint.send(key, _GREETING)
        except (ConnectionError, TimeoutError):
            sides[0]["broke_it"] = True  # the peer was dead, stopped, leaving or cut off
            endpoint.abort()
            return
        await self.converse(endpoint, sides, 0, key)

    async def greet(self, endpoint):
        try:
            key = await endpoint.recv(_GREETING)
        except ENDINGS:
            return
        with self.actor.reporting(f"connection {key}, accepted:"):
            await self.converse(endpoint, ledger.load(self.ledger_path(key)), 1, key)

    async def converse(self, endpoint, sides, side, key):
        asyncio.current_task().set_name(f"side {side} of connection {key}")
        async with endpoint:
            await Conversation(self.actor, endpoint, sides, side, self.actor.seed << 32 | key).run()

    def ledger_path(self, key):
        return self.actor.folder / f"{key}.ledger"

    def answer(self, key, argument):
        # Nobody hears of a handler's error once its call is cancelled.
        with self.actor.reporting():
            assert key not in self.calls_run, "a call ran twice"
            assert np.array_equal(argument, noise(key, argument.size)), "an argument differs"
        self.calls_run.add(key)
        return noise(key + 1, argument.size)

    async def answer_later(self, key, argument):
        await self.actor.dawdle()
        return self.answer(key, argument)

    def expose(self):
        caller = aiocomm.caller()
        make = self.random.choice([np.empty, aiocomm.empty])
        region = caller.worker.expose(make(REGION_BYTES, np.uint8))
        closed = self.tasks.create_task(caller.wait_closed())
        closed.add_done_callback(functools.partial(close_region, region))
        return region.key


def close_region(region, _):
    region.close()


def holds_anything(worker):
    held = worker.statistics()
    return (
        held.endpoints
        or held.discards
        or held.open_requests
        or held.unread_messages
        or held.unread_bytes
        or held.committed_bytes
    )
