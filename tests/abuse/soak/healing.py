"""An episode of a job whose ranks are killed and replaced, while it shrinks and grows."""

import asyncio
import contextlib
import random

import aiocomm
from tests.abuse.soak import hosts
from tests.abuse.soak.job import Collective

_FAILURES = (aiocomm.PeerFailedError, aiocomm.AbortedError)


def direct(cast):
    size = cast.random.randint(2, 5)
    sharing = cast.random.choice([1, 1, 0.6, 0])
    address = aiocomm.unique_id(hosts.address_of(0))
    for _ in range(size):
        cast.start(found, size, address, cast.random.random() < sharing)
    cast.wait_for_all("invitation")
    for _ in cast.moments():
        luck = cast.random.random()
        if luck < 0.3:
            invitations = cast.said("invitation")
            # One that has been in the job is spared. The others may be at any step of joining.
            spared = cast.random.choice([each for each in cast.living if each in invitations])
            others = [each for each in cast.living if each != spared]
            for victim in cast.random.sample(others, min(len(others), cast.random.randint(1, 2))):
                cast.kill(victim)
                cast.start(join, cast.random.random() < sharing)
        elif luck > 0.8:
            cast.stop_one()
    cast.finish()
    worlds = {}
    for history in cast.said("history").values():
        for generation, members in history:
            if worlds.setdefault(generation, members) != members:
                cast.faults.append(f"the job split into {worlds[generation]} and {members}")


async def found(actor, size, address, shares):
    comm = aiocomm.Communicator(
        actor.number, size, address, shared_memory=shares, **actor.options()
    )
    await take_part(actor, await comm.__aenter__())


async def join(actor, shares):
    while not actor.has_heard("over"):
        # Old invitations are tried too, and those of the dead.
        path = actor.random.choice(list(actor.folder.glob("*.invitation")))
        comm = aiocomm.join(path.read_text().strip('"'), shared_memory=shares, **actor.options())
        try:
            await comm.__aenter__()
        except (aiocomm.PeerFailedError, aiocomm.AuthenticationError):
            actor.counts["stale invitations"] += 1
            await asyncio.sleep(0.01)
        else:
            actor.counts["admissions"] += 1
            return await take_part(actor, comm)


async def take_part(actor, comm):
    history = []
    try:
        while True:
            try:
                following = await work(actor, comm, history)
            except _FAILURES:
                following = await comm.shrink()
                actor.counts["shrinks"] += 1
            if following is None:
                return
            old, comm = comm, following
            await old.close()
    finally:
        await comm.close()


async def work(actor, comm, history):
    """Run collectives until the episode is over, or until there is a larger communicator."""
    views = await comm.allgather([actor.number, history[-1][0] if history else 0])
    members = [number for number, _ in views]
    generation = max(generation for _, generation in views) + 1
    history.append((generation, None))
    # Once all have counted it, no later world can have this generation, unless the job has split.
    await comm.barrier()
    history[-1] = generation, members
    actor.say("history", [each for each in history if each[1]])
    actor.say("invitation", comm.invitation)
    dice = random.Random(await comm.broadcast(actor.random.getrandbits(32)))
    while not await comm.allreduce(actor.has_heard("over"), "lor"):
        if (grown := await comm.grow()) is not None:
            assert grown.rank == comm.rank
            actor.counts["grows"] += 1
            return grown
        collective = Collective(comm, dice)
        with contextlib.ExitStack() as stack:
            stack.callback(collective.give_up)
            await collective.check()
        actor.counts["collectives"] += 1
    return None
