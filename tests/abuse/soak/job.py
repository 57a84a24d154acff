"""An episode of ranks that run collectives, and shrink whenever one fails."""

import asyncio
import contextlib
import itertools
import random
from socket import SHUT_RDWR

import numpy as np

import aiocomm
from tests.abuse.soak import hosts
from tests.abuse.soak.actor import LARGEST, SCRIBBLE, noise, random_size

_FAILURES = (aiocomm.PeerFailedError, aiocomm.AbortedError, aiocomm.EndpointClosedError)


def direct(cast):
    size = cast.random.randint(3, 6)
    sharing = cast.random.choice([1, 1, 0.6, 0])
    may_cut = cast.random.random() < 0.4
    reproducible = cast.random.random() < 0.2
    address = aiocomm.unique_id(hosts.address_of(0))
    for _ in range(size):
        options = {"shared_memory": cast.random.random() < sharing, "reproducible": reproducible}
        cast.start(play, size, address, may_cut, options)
    cast.wait_for_all("entered")
    for _ in cast.moments():
        luck = cast.random.random()
        if luck < 0.2 / cast.seconds:
            for victim in cast.random.sample(list(cast.living), 2)[: cast.random.choice([1, 1, 2])]:
                if len(cast.living) > 2:
                    cast.kill(victim)
        elif luck > 0.8:
            cast.stop_one()
    cast.finish()
    worlds = {frozenset(world) for worlds in cast.said("worlds").values() for world in worlds}
    for first, second in itertools.combinations(worlds, 2):
        if not (first <= second or second <= first):
            cast.faults.append(f"the job split into {sorted(first)} and {sorted(second)}")


async def play(actor, size, address, may_cut, options):
    comm = aiocomm.Communicator(actor.number, size, address, **actor.options(), **options)
    async with contextlib.AsyncExitStack() as stack:
        rank = Rank(actor, await stack.enter_async_context(comm), may_cut)
        stack.push_async_callback(lambda: rank.comm.close())
        actor.say("entered")
        await rank.run()


class Rank:
    def __init__(self, actor, comm, may_cut):
        self.actor = actor
        self.random = actor.random
        self.comm = comm
        self.may_cut = may_cut
        self.members = list(range(comm.world_size))  # by their first ranks
        self.worlds = []
        self.spent = []

    async def run(self):
        while True:
            try:
                return await self.work()
            except (*_FAILURES, TimeoutError):
                self.comm.abort()
            try:
                await self.shrink()
            except aiocomm.AbortedError:
                if not self.actor.has_heard("cut"):
                    raise
                self.actor.counts["ranks left out"] += 1
                return

    async def shrink(self):
        old, self.comm = self.comm, await self.comm.shrink()
        await old.close()
        self.members = [self.members[rank] for rank in self.comm.parent_ranks]
        self.actor.counts["shrinks"] += 1
        while self.spent:
            assert (self.spent.pop() == SCRIBBLE).all(), "a collective wrote on after its end"

    async def work(self):
        comm = self.comm
        views = await comm.allgather(self.members)
        assert views == [self.members] * comm.world_size, f"the ranks disagree: {views}"
        assert self.members[comm.rank] == self.actor.number
        if self.members not in self.worlds:
            self.worlds.append(self.members)
            self.actor.say("worlds", self.worlds)
        dice = random.Random(await comm.broadcast(self.random.getrandbits(32)))
        while not await comm.allreduce(self.actor.has_heard("over"), "lor"):
            self.make_trouble()
            if dice.random() < 0.05:
                await self.split(dice)
            elif dice.random() < 0.1:
                await self.pass_messages(dice)
            else:
                await self.batch(comm, dice)

    def make_trouble(self):
        luck, other = self.random.random(), self.random.randrange(self.comm.world_size)
        if luck < 0.005:
            self.comm.abort()
        elif luck > 0.997 and self.may_cut and other != self.comm.rank:
            (self.actor.folder / "cut").touch()
            self.actor.counts["cuts"] += 1
            cut_later(self.comm.endpoint(other), self.random.expovariate(100))

    async def batch(self, comm, dice):
        """Start several collectives at once, and check each."""
        started = []
        try:
            for _ in range(dice.choice([1, 1, 2, 5])):
                started.append(Collective(comm, dice))
            for collective in started:
                if self.random.random() < 0.03:
                    async with self.actor.impatience():
                        await collective.check()
                else:
                    await collective.check()
                self.actor.counts["collectives"] += 1
        except BaseException as error:
            self.actor.counts["cancellations"] += isinstance(error, TimeoutError)
            for collective in started:
                self.spent += collective.give_up()
            raise

    async def split(self, dice):
        colors = [dice.choice([0, 0, 1, None]) for _ in self.members]
        batch_dice = random.Random(dice.random())
        part = await self.comm.split(colors[self.comm.rank])
        if part is not None:
            async with part:
                alike = [
                    rank for rank, color in enumerate(colors) if color == colors[self.comm.rank]
                ]
                assert part.parent_ranks == alike
                await self.batch(part, batch_dice)

    async def pass_messages(self, dice):
        comm, key, size = self.comm, dice.getrandbits(32), random_size(dice)
        source = (comm.rank - 1) % comm.world_size
        comm.send(noise(key + comm.rank, size), (comm.rank + 1) % comm.world_size).release()
        await comm.barrier()  # so the source has sent, even if it now goes to shrink
        assert np.array_equal(await comm.recv(source), noise(key + source, size))


def cut_later(endpoint, delay):
    def cut():
        link = endpoint._link
        if link.transport == "ofi" and not link.broken:
            link.port.close()  # The fabric loses what it holds, and the job must not notice.
        if link.transport in ("shm", "tcp"):
            with contextlib.suppress(OSError):
                (link.socket if link.transport == "tcp" else link._doorbell).shutdown(SHUT_RDWR)

    asyncio.get_running_loop().call_later(delay, cut)


class Collective:
    """One that all ranks choose alike, with the result that this rank must get."""

    def __init__(self, comm, dice):
        rank, size = comm.rank, comm.world_size
        name = self.name = dice.choice(list(_EXPECTED))
        key, root = dice.getrandbits(32), dice.randrange(size)
        dtype = dice.choice([np.uint8, np.int32, np.float32, np.float16])
        largest = dice.choice([100, 10_000, 100_000, LARGEST // 2])
        count = random_size(dice, largest) // np.dtype(dtype).itemsize // size
        # Small numbers, whose sums are exact in any order.
        inputs = np.array([noise(key + each, count * size) for each in range(size)], dtype)
        inputs = inputs.reshape(size, size, count)
        self.expected = _EXPECTED[name](inputs, rank, root)
        self.data = dice.choice([np.empty, aiocomm.empty])((size, count), dtype)
        self.data[...] = inputs[rank]
        self.out = None
        if dice.random() < 0.5 and self.expected is not None:
            self.out = np.empty_like(self.expected)
        if dice.random() < 0.3 and name in ("allreduce", "scan", "alltoall", "broadcast"):
            self.out = self.data
        roots = {"root": root} if name in ("reduce", "broadcast", "gather", "scatter") else {}
        self.request = getattr(comm, name)(self.data, out=self.out, **roots)

    async def check(self):
        result = await self.request
        assert np.array_equal(result, self.expected), f"{self.name} gave a wrong result"
        self.data.view(np.uint8)[...] = SCRIBBLE

    def give_up(self):
        """Returns its buffers, which nothing may write to from now on."""
        self.request.cancel()
        self.request.release()
        buffers = [each.view(np.uint8) for each in (self.data, self.out) if each is not None]
        for buffer in buffers:
            buffer[...] = SCRIBBLE
        return buffers


def _sum(inputs):
    return inputs.sum(0, dtype=np.float32 if inputs.dtype == np.float16 else None).astype(
        inputs.dtype
    )


_EXPECTED = {
    "allreduce": lambda inputs, rank, root: _sum(inputs),
    "reduce": lambda inputs, rank, root: _sum(inputs) if rank == root else None,
    "reduce_scatter": lambda inputs, rank, root: _sum(inputs[:, rank : rank + 1]),
    "scan": lambda inputs, rank, root: _sum(inputs[: rank + 1]),
    "broadcast": lambda inputs, rank, root: inputs[root],
    "allgather": lambda inputs, rank, root: inputs,
    "gather": lambda inputs, rank, root: inputs if rank == root else None,
    "scatter": lambda inputs, rank, root: inputs[root, rank],
    "alltoall": lambda inputs, rank, root: np.ascontiguousarray(inputs[:, rank]),
}
