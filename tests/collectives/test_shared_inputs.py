"""Reductions whose inputs are shared arrays, which the other ranks read where they lie."""

import itertools
import mmap
from unittest import mock

import numpy as np
import pytest

import aiocomm
from tests.collectives.worlds import every_placement, one_loop, results, world, world_with_processes

# A slab is read directly from its second use on.
USES = range(3)


def shared(values):
    array = aiocomm.empty(values.shape, values.dtype)
    array[:] = values
    return array


def inputs(ranks, count, seed):
    return np.random.default_rng(seed).integers(1000, size=(ranks, count)).astype(np.float32)


def segment_stages_touched():
    """The resident bytes of this process's mappings of a segment for two ranks."""
    with open("/proc/self/smaps") as smaps:
        regions = smaps.read().split("/memfd:aiocomm")[1:]
    sizes = [{line.split()[0]: line.split()[-2] for line in r.splitlines()[1:6]} for r in regions]
    segment_kib = -(-aiocomm._fast.segment_memory_size(2) // mmap.PAGESIZE) * mmap.PAGESIZE // 1024
    return sum(int(size["Rss:"]) for size in sizes if int(size["Size:"]) == segment_kib) * 1024


@one_loop
@every_placement
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.sampled("2-shm", "3-mixed")
async def test_shared_inputs_give_numpys_answers(placement, size):
    sharers = [range(size), [0], range(1, size)]
    async with world(size, placement) as comms:
        for count, sharing, use in itertools.product([5000, 300_001], sharers, USES):
            table = inputs(size, count, use)
            xs = [shared(row) if rank in sharing else row.copy() for rank, row in enumerate(table)]
            total = table.sum(0)
            for found in await results(comm.allreduce(xs[comm.rank]) for comm in comms):
                np.testing.assert_array_equal(found, total)
            parts = await results(comm.reduce_scatter(xs[comm.rank]) for comm in comms)
            np.testing.assert_array_equal(np.concatenate(parts), total)
            at_root = await results(comm.reduce(xs[comm.rank], 1, "max") for comm in comms)
            np.testing.assert_array_equal(at_root[1], table.max(0))
            # Some in place and some not, which must not let one overwrite what another reads.
            outs = [x if rank % 2 or use else np.empty_like(x) for rank, x in enumerate(xs)]
            await results(comm.allreduce(xs[comm.rank], out=outs[comm.rank]) for comm in comms)
            np.testing.assert_array_equal(outs, [total] * size)


@one_loop
async def test_more_slabs_than_are_remembered_give_the_right_answers():
    async with world(2) as comms:
        tables = [inputs(2, 4500 * 2**power, power) for power in range(10)]
        held = [[shared(row) for row in table] for table in tables]
        for index in [*range(10), *range(9, -1, -1)] * 2:
            found = await results(comm.allreduce(held[index][comm.rank][3:]) for comm in comms)
            np.testing.assert_array_equal(found[0], tables[index].sum(0)[3:])


@one_loop
async def test_shared_inputs_are_not_staged():
    async with world(2) as comms:
        xs = [shared(row) for row in inputs(2, 1 << 20, 0)]
        await results(comm.allreduce(xs[comm.rank][:4096]) for comm in comms)
        before = segment_stages_touched()
        await results(comm.allreduce(xs[comm.rank]) for comm in comms)
        assert segment_stages_touched() == before
        await results(comm.allreduce(xs[comm.rank].copy()) for comm in comms)
        assert segment_stages_touched() > before


@one_loop
async def test_ranks_that_cannot_map_each_others_arrays_stage_them():
    with mock.patch("aiocomm.collectives.peer_slabs.opened_in", side_effect=PermissionError):
        async with world(2) as comms:
            for use in USES:
                table = inputs(2, 50_000, use)
                found = await results(comm.allreduce(shared(table[comm.rank])) for comm in comms)
                np.testing.assert_array_equal(found, [table.sum(0)] * 2)


async def test_an_input_overwritten_after_a_cancellation_reaches_no_result():
    async with world(2) as (slow, quick):
        xs = [shared(row) for row in inputs(2, 10_000, 0)]
        for _ in USES:
            await results([slow.allreduce(xs[0]), quick.allreduce(xs[1])])
        waiting = slow.allreduce(xs[0])
        # The second to enter gets as far as its last step before the first has read anything.
        assert quick.allreduce(xs[1]).cancel()
        xs[1][:] = np.nan
        with pytest.raises(aiocomm.AbortedError):
            await waiting


async def test_another_process_is_read_directly():
    body = (
        "x = aiocomm.empty(200_000, 'f8')\n"
        "for use in range(4):\n"
        "    x[:] = use\n"
        "    print(set((await comm.allreduce(x, out=x if use == 3 else None)).tolist()))"
    )
    async with world_with_processes(2, {1: body}) as (comm, other):
        x = aiocomm.empty(200_000, "f8")
        for use in range(4):
            x[:] = 10 * use
            assert set(await comm.allreduce(x)) == {11 * use}
            assert await other.line() == str({11.0 * use})
