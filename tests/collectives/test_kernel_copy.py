"""On one host, large data goes through the segment's stages, or the kernel copies it once."""

import asyncio

import numpy as np
import pytest

from aiocomm import AbortedError, PeerFailedError
from tests.collectives.seccomp import KILL, REFUSE, filter_reads
from tests.collectives.worlds import (
    closing,
    one_loop,
    outcomes,
    results,
    world,
    world_with_processes,
)
from tests.support import turns

pytestmark = one_loop

# The third and fourth use of a size try the kernel's copy.
STAGED_USES, USES = 2, 5

ALLGATHERS = """\
import numpy as np
for use in range({uses}):
    first, second = await comm.allgather(np.full(300_001, 10 * use + 1))
    print(set(first.tolist()), set(second.tolist()))"""


def table(size, count, seed):
    return np.random.default_rng(seed).integers(1 << 30, size=(size, size, count), dtype="i4")


def laid_out(values, layout):
    if layout == "strided":
        holder = np.empty((*values.shape, 2), values.dtype)[..., 0]
        holder[...] = values
        return holder
    return values.copy()


@pytest.mark.parametrize(
    ("source", "target"), [("flat", "flat"), ("strided", "flat"), ("flat", "strided")]
)
@pytest.mark.parametrize(("size", "count"), [(2, 350_003), (3, 90_001)])
async def test_either_way_of_copying_gives_the_same_data(size, count, source, target):
    def blank(*shape):
        return laid_out(np.zeros((*shape, count), "i4"), target)

    async with world(size) as comms:
        for use in range(USES):
            values, root = table(size, count, use), use % size
            # Only one rank's input is awkward, and all must then fall back together.
            xs = [laid_out(x, source if rank == 1 else "flat") for rank, x in enumerate(values)]
            found = await results(c.alltoall(xs[c.rank], out=blank(size)) for c in comms)
            assert np.array_equal(found, values.swapaxes(0, 1))
            found = await results(c.allgather(xs[c.rank][0], out=blank(size)) for c in comms)
            assert np.array_equal(found, [values[:, 0]] * size)
            found = await results(c.gather(xs[c.rank][0], root, out=blank(size)) for c in comms)
            assert np.array_equal(found[root], values[:, 0])
            found = await results(c.scatter(xs[c.rank], root, out=blank()) for c in comms)
            assert np.array_equal(found, values[root])
            found = await results(c.broadcast(xs[c.rank][0], root, out=blank()) for c in comms)
            assert np.array_equal(found, [values[root, 0]] * size)


async def test_the_kernel_copies_uneven_data_and_data_that_is_swapped_in_place():
    async with world(3) as comms:
        for use in range(USES):
            values = table(3, 100_000, use)
            uneven = [values[0, 0], {"tiny": use}, values[2].tobytes()]
            for found in await results(c.allgather(uneven[c.rank]) for c in comms):
                assert np.array_equal(found[0], uneven[0])
                assert found[1:] == uneven[1:]
            xs = list(values.copy())
            await results(c.alltoall(xs[c.rank], out=xs[c.rank]) for c in comms)
            assert np.array_equal(xs, values.swapaxes(0, 1))


async def test_data_overwritten_after_a_cancellation_reaches_no_result():
    async with world(3) as parents:
        for case in range(12):
            async with closing(await results(comm.split(0) for comm in parents)) as comms:
                xs = [np.ones(200_000) for _ in comms]
                for _ in range(STAGED_USES):
                    await results(map(type(comms[0]).allgather, comms, xs))
                requests = [comm.allgather(xs[comm.rank]) for comm in comms]
                await turns(case // 3)
                requests[case % 3].cancel()
                xs[case % 3][:] = -1
                for outcome in await outcomes(requests):
                    if not isinstance(outcome, AbortedError | asyncio.CancelledError):
                        assert (np.array(outcome) == 1).all()


async def exchange_with_a_filtered_rank(verdict, done):
    body = filter_reads(verdict) + ALLGATHERS.format(uses=USES)
    async with world_with_processes(2, {1: body}) as (comm, other):
        for use in range(USES):
            found = await comm.allgather(np.full(300_001, 10 * use))
            assert [set(each.tolist()) for each in found] == [{10 * use}, {10 * use + 1}]
            assert await other.line() == f"{ {10 * use} } { {10 * use + 1} }"
            done.append(use)


async def test_where_one_rank_may_not_read_the_others_all_use_the_stages():
    await exchange_with_a_filtered_rank(REFUSE, done := [])
    assert len(done) == USES


async def test_the_kernels_copy_is_tried_and_a_death_in_it_is_an_error():
    done = []
    with pytest.raises(PeerFailedError, match="rank 1"):
        await exchange_with_a_filtered_rank(KILL, done)
    assert len(done) == STAGED_USES
