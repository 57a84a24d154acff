"""Disagreement, cancellation, deadlines and death give errors, never hangs."""

import asyncio
import itertools

import numpy as np
import pytest

from aiocomm import ANY, AbortedError, MismatchError, PeerFailedError
from aiocomm.collectives.recovery import timeouts
from aiocomm.core.listener import RefusalError
from tests.collectives.worlds import (
    check_shrinks,
    closing,
    errors,
    every_placement,
    one_loop,
    outcomes,
    results,
    world,
    world_with_processes,
)
from tests.support import turns, until

SMALL, LARGE = np.ones(4, np.float32), np.ones(1 << 20, np.float32)
WAIT_FOR_EVER = "await asyncio.Event().wait()"

DISAGREEMENTS = [
    (lambda c: c.allreduce(SMALL), lambda c: c.barrier(), "called allreduce", "called barrier"),
    (lambda c: c.allreduce(LARGE), lambda c: c.scan(LARGE), "called allreduce", "called scan"),
    (lambda c: c.alltoall([1] * 5), lambda c: c.allgather(1), "alltoall", "allgather"),
    (lambda c: c.split(0), lambda c: c.allgather([0, 0, 0]), "split", "allgather"),
    (lambda c: c.allreduce(SMALL), lambda c: c.allreduce(LARGE), "[4]", "[1048576]"),
    (lambda c: c.allreduce(LARGE), lambda c: c.allreduce(SMALL[:0]), "[0]", "[1048576]"),
    (lambda c: c.reduce(LARGE), lambda c: c.reduce(LARGE[:2000]), "[2000]", "[1048576]"),
    (lambda c: c.allreduce(SMALL), lambda c: c.allreduce(SMALL.view("i4")), "float32", "int32"),
    (lambda c: c.allreduce(LARGE), lambda c: c.allreduce(LARGE, "max"), "op='sum'", "op='max'"),
    (lambda c: c.broadcast(LARGE, 0), lambda c: c.broadcast(LARGE, 1), "root=0", "root=1"),
    (lambda c: c.gather(1, 2), lambda c: c.gather(1, 3), "root=2", "root=3"),
    (
        lambda c: c.reduce_scatter(SMALL),
        lambda c: c.reduce_scatter(SMALL.reshape(2, 2)),
        "4 rows",
        "2 rows",
    ),
]


@every_placement
async def test_ranks_that_disagree_all_get_an_error_naming_the_difference(placement):
    async with world(5, placement) as parents:
        for case, (usual, odd, *phrases) in enumerate(DISAGREEMENTS):
            async with closing(await results(comm.split(0) for comm in parents)) as comms:
                requests = [(odd if comm.rank == case % 5 else usual)(comm) for comm in comms]
                queued = [comm.barrier() for comm in comms]
                await errors(requests, MismatchError, f"rank {case % 5} ", *phrases)
                await errors(queued, AbortedError, "shrink")
        await results(comm.barrier() for comm in parents)


@one_loop
@pytest.mark.parametrize("placement", ["shm", "mixed"])
async def test_a_disagreement_is_found_by_ranks_that_signal_through_a_tree(placement):
    async with world(20 if placement == "mixed" else 11, placement) as comms:
        assert await results(comm.allreduce(1) for comm in comms) == [len(comms)] * len(comms)
        requests = [comm.allreduce(SMALL, "max" if comm.rank == 10 else "sum") for comm in comms]
        await errors(requests, MismatchError, "rank 10 ", "op='max'")


@one_loop
@pytest.mark.parametrize("late", [0, 1, 2])
async def test_a_rank_that_disagrees_long_after_the_others_stalled_is_found(late):
    async with world(3, "tcp") as comms:
        others = [comm for comm in comms if comm.rank != late]
        requests = [comm.allreduce(SMALL) for comm in others]
        await until(lambda: comms[late]._membership.supervisor.stalls._heard)
        await errors([*requests, comms[late].barrier()], MismatchError, f"rank {late} ")


@every_placement
@pytest.mark.parametrize("how", ["mismatch", "cancel", "abort"])
async def test_shrink_gives_a_working_communicator_after_an_abort(placement, how):
    async with world(4, placement) as comms:
        *others, culprit = comms
        requests = [comm.allreduce(LARGE) for comm in others]
        if how == "mismatch":
            await errors([*requests, culprit.barrier()], MismatchError)
        elif how == "cancel":
            assert culprit.allreduce(LARGE).cancel()
            await errors(requests, AbortedError, "rank 3 cancelled collective #1")
        else:
            culprit.abort()
            await errors(requests, AbortedError, "rank 3 called abort()")
        await errors((comm.barrier() for comm in comms), AbortedError)
        passed_on = [comm.sendrecv(comm.rank, (comm.rank + 1) % 4, ANY) for comm in comms]
        assert await results(passed_on) == [3, 0, 1, 2]
        await check_shrinks(comms)


@one_loop
@every_placement
async def test_a_collective_cancelled_at_any_point_lets_go_of_its_buffer(placement, caplog):
    calls = [
        lambda comm, x: comm.allreduce(x, out=x),
        lambda comm, x: comm.broadcast(root=0, out=x),
        lambda comm, x: comm.alltoall(x, out=x),
        lambda comm, x: comm.scan(x, out=x),
    ]
    async with world(3, placement) as parents:
        for case in range(24):
            async with closing(await results(comm.split(0) for comm in parents)) as comms:
                arrays = [np.ones((3, 1 << 18)) for _ in comms]
                requests = list(map(calls[case % 4], comms, arrays))
                await turns(case // 4 * 3)
                was_cancelled = requests[case % 3].cancel()
                arrays[case % 3][...] = -1
                for outcome in await outcomes(requests):
                    if isinstance(outcome, BaseException):
                        assert was_cancelled
                        assert isinstance(outcome, AbortedError | asyncio.CancelledError), outcome
                assert (arrays[case % 3] == -1).all()
    assert not caplog.text


async def test_the_sends_of_an_aborted_collective_are_not_logged_as_failures(caplog):
    # With so little credit, the sends wait for receives that the other rank never posts.
    async with world(2, "tcp", max_unread_bytes="64KiB") as (root, other):
        request = root.allreduce(LARGE)
        await until(lambda: other.worker.statistics().unread_messages)
        assert request.cancel()
        await until(lambda: not other.worker.statistics().unread_messages)
    assert not caplog.text


@every_placement
async def test_cancelling_a_queued_collective_spares_the_earlier_ones(placement):
    async with world(3, placement) as (first, *others):
        earlier, cancelled, later = first.allreduce(LARGE), first.barrier(), first.barrier()
        assert cancelled.cancel()
        await errors([later], AbortedError, "#2")
        for result in await results([earlier, *(comm.allreduce(LARGE) for comm in others)]):
            assert (result == 3).all()
        await errors((comm.barrier() for comm in others), AbortedError, "#2")


async def test_asyncios_own_timeout_cancels_a_collective(transport):
    async with world(2, transport) as (first, second):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.barrier(), 0.01)
        await until(lambda: second._group.revoked_from == 1)
        await errors([second.barrier()], AbortedError, "rank 0 cancelled")


@one_loop
async def test_a_timeout_names_the_ranks_that_never_entered(transport, monkeypatch):
    monkeypatch.setattr(timeouts, "_ROLL_CALL_SECONDS", 60)  # a busy machine is no absence
    async with world(4, transport, timeout=2) as comms:
        requests = [comms[rank].allreduce(1) for rank in (0, 2)]
        found = await errors(requests, TimeoutError | AbortedError, "ranks 1, 3 never entered")
        assert TimeoutError in map(type, found)
        await until(lambda: all(comm._group.revoked_from == 1 for comm in comms))
        await errors((comms[rank].allreduce(1) for rank in (1, 3)), AbortedError, "timeout of 2 s")
        await check_shrinks(comms)


@one_loop
@pytest.mark.parametrize(("victim", "moment"), [(0, "before"), (4, "waiting"), (6, "during")])
async def test_a_killed_rank_is_named_on_every_survivor(transport, victim, moment):
    count = 1 << 20
    body = "await comm.barrier()\n"
    if moment == "during":
        body += f"import numpy\nsum = comm.allreduce(numpy.ones({count}))\n"
    body += "print()\ninput()"
    # Of eight ranks, some have no connection to the victim.
    async with world_with_processes(8, {victim: body}, shared_memory=transport == "shm") as ranks:
        process = ranks.pop(victim)
        await results(comm.barrier() for comm in ranks)
        await process.line()
        if moment == "before":
            process.kill()
            await process.wait()
        requests = [comm.allreduce(np.ones(count)) for comm in ranks]
        requests += [comm.barrier() for comm in ranks]
        await turns()
        process.kill()
        found = await errors(requests, PeerFailedError, f"rank {victim} failed")
        found += await errors((comm.barrier() for comm in ranks), PeerFailedError)
        assert {error.rank for error in found} == {victim}
        assert {comm.failed_ranks for comm in ranks} == {frozenset({victim})}
        await check_shrinks(ranks)


async def test_a_death_fails_only_the_messages_that_involve_the_dead(transport):
    bodies = {2: f"await comm.send('last words', 0, tag=5)\nprint()\n{WAIT_FOR_EVER}"}
    async with world_with_processes(3, bodies, shared_memory=transport == "shm") as ranks:
        first, second, process = ranks
        await process.line()
        failing = [first.recv(2), first.recv(ANY), first.send(b"", 2, complete="matched")]
        failing.append(second.sendrecv(1, None, 2))
        spared = first.recv(1, tag=1)
        process.kill()
        assert {error.rank for error in await errors(failing, PeerFailedError)} == {2}
        await errors([second.send(1, 2), second.recv(2)], PeerFailedError, "rank 2")
        assert await first.recv(2, tag=5) == "last words"
        from_anyone = first.recv(ANY)
        await results([second.send("a", 0, tag=1), second.send("b", 0)])
        assert await results([spared, from_anyone]) == ["a", "b"]


async def test_survivors_that_exit_on_the_error_do_not_get_the_blame(transport):
    async def fail_and_exit(comm):
        async with comm:
            await comm.allreduce(LARGE)

    options = {"shared_memory": transport == "shm"}
    async with world_with_processes(8, {3: f"print()\n{WAIT_FOR_EVER}"}, **options) as ranks:
        process = ranks.pop(3)
        await process.line()
        process.kill()
        found = await errors(map(fail_and_exit, ranks), PeerFailedError)
        assert {error.rank for error in found} == {3}


async def test_an_error_in_a_split_communicator_names_its_own_rank(transport):
    bodies = {0: f"child = await comm.split(0, -comm.rank)\nprint()\n{WAIT_FOR_EVER}"}
    async with world_with_processes(5, bodies, shared_memory=transport == "shm") as ranks:
        process, *parents = ranks
        splits = [comm.split(comm.rank % 2, -comm.rank) for comm in parents]
        async with closing(await results(splits)) as children:
            await process.line()
            process.kill()
            requests = [children[1].barrier(), children[3].barrier(), children[1].recv(2)]
            found = await errors(requests, PeerFailedError, "rank 2 (the job's rank 0)")
            assert {error.rank for error in found} == {2}
            assert await results(children[index].allreduce(1) for index in (0, 2)) == [2, 2]


async def test_leaving_by_an_exception_is_a_failure(transport):
    async with world(3, transport) as (first, *others):
        requests = [comm.barrier() for comm in others]
        with pytest.raises(KeyError):
            async with first:
                raise KeyError
        found = await errors(requests, PeerFailedError, "rank 0 failed")
        assert {error.rank for error in found} == {0}
        await check_shrinks(others)


async def test_a_forked_child_neither_uses_nor_keeps_alive_its_parents_rank(transport):
    body = """\
if os.fork() == 0:
    try:
        comm.barrier()
    except aiocomm.StateError:
        print("refused")
        sys.stdin.read()
    os._exit(0)
await comm.barrier()
await asyncio.Event().wait()"""
    async with world_with_processes(2, {1: body}, shared_memory=transport == "shm") as ranks:
        comm, process = ranks
        assert await process.line() == "refused"
        await comm.barrier()
        process.kill()
        await errors([comm.barrier()], PeerFailedError, "rank 1")


async def test_a_rank_told_to_wait_for_a_call_notices_when_the_caller_is_gone():
    async with world(8, "tcp") as comms:
        caller, callee = next(
            (caller, callee)
            for callee, caller in itertools.combinations(range(8), 2)
            if callee not in comms[caller]._job.endpoints
        )
        # The callee answers as if its own call were on its way.
        refused = asyncio.Event()

        def refuse(rank):
            refused.set()
            raise RefusalError("crossed")

        comms[callee].worker._listener.on_rank_call = refuse
        receiving = comms[caller].recv(callee)
        await refused.wait()
        await comms[callee].worker.stop_listening()
        with pytest.raises(PeerFailedError) as failure:
            await receiving
        assert failure.value.rank == callee
