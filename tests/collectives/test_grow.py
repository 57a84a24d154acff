"""A running job takes in newcomers."""

import asyncio
import logging
import signal

import numpy as np
import pytest

import aiocomm
from aiocomm import (
    AbortedError,
    AuthenticationError,
    ConfigError,
    MismatchError,
    PeerFailedError,
    StateError,
)
from aiocomm.collectives.entrance import door
from aiocomm.collectives.growth.invitation import Invitation
from tests.collectives.newcomers import check_world, knocking, naming, visitors
from tests.collectives.worlds import (
    closing,
    errors,
    every_placement,
    one_loop,
    outcomes,
    reserved_address,
    results,
    world,
)
from tests.support import certificates, peer_process, turns, until


async def check_grows(comms, tasks, count=None):
    async with closing(await results(comm.grow(count) for comm in comms)) as grown:
        assert [comm.rank for comm in grown] == [comm.rank for comm in comms]
        await check_world([*grown, *await results(tasks)], len(comms))


@every_placement
@pytest.mark.parametrize(("size", "count"), [(1, 1), (2, 1), (3, 2), (1, 5), (5, 4)])
async def test_members_keep_their_ranks_and_newcomers_follow(placement, size, count):
    async with world(size, placement) as comms:
        options = {"shared_memory": placement != "tcp"}
        async with knocking(comms[-1].invitation, count, comms, **options) as tasks:
            await check_grows(comms, tasks)
            assert all(task.result().joined for task in tasks)
        assert not any(comm.joined for comm in comms)
        assert await results(comm.allreduce(1) for comm in comms) == [size] * size


async def test_a_newcomer_shares_memory_with_the_members():
    async with (
        world(2) as comms,
        knocking(comms[0].invitation) as [task],
        closing(await results(comm.grow(1) for comm in comms)) as grown,
    ):
        everyone = [*grown, await task]
        sums = await results(comm.allreduce(np.ones(1 << 18)) for comm in everyone)
        assert all((total == 3).all() for total in sums)
        assert everyone[2].endpoint(0).transport == "shm"
        assert [comm.local_rank for comm in everyone] == [0, 1, 2]


@every_placement
async def test_with_nobody_waiting_every_rank_gets_none_in_call_order(placement):
    async with world(3, placement) as comms:
        requests = [(comm.grow(), comm.allreduce(1), comm.grow()) for comm in comms]
        assert await results(r for each in requests for r in each) == [None, 3, None] * 3


async def test_later_collectives_wait_for_a_grow_that_admits():
    async with world(2) as comms, knocking(comms[0].invitation, 1, comms) as [task]:
        requests = [(comm.grow(), comm.grow(), comm.allreduce(1)) for comm in comms]
        first, second, sums = [await results(each) for each in zip(*requests, strict=True)]
        async with closing(first):
            assert (second, sums) == ([None, None], [2, 2])
            await check_world([*first, await task], 2)


async def test_a_count_waits_for_that_many_and_leaves_the_rest_waiting():
    async with world(5) as comms:
        invitation = naming(comms[0].invitation, 3)
        growing = [comm.grow(2) for comm in comms]
        async with knocking(invitation, 1, [comms[3]]) as early:
            await turns()
            assert not any(request.done() for request in growing)
            async with knocking(invitation, 2) as late, closing(await results(growing)) as grown:
                admitted = [await early[0], await next(asyncio.as_completed(late))]
                await check_world([*grown, *admitted], 5)
                await until(lambda: visitors(grown[3]) == 1)
                await check_grows([*grown, *admitted], [t for t in late if not t.done()], 1)


async def test_too_few_newcomers_are_a_timeout_that_admits_none_and_breaks_nothing():
    async with world(2, timeout=3) as comms, knocking(comms[0].invitation, 1, comms) as tasks:
        await errors((comm.grow(2) for comm in comms), TimeoutError, "admitted nobody", "(1)")
        assert not tasks[0].done()
        await check_grows(comms, tasks)


async def test_a_newcomer_that_is_not_admitted_in_time_is_told_what_is_missing():
    async with world(2) as comms:
        with pytest.raises(TimeoutError, match=r"comm\.grow"):
            await aiocomm.join(comms[0].invitation, timeout=0.2).__aenter__()
        assert await results(comm.grow() for comm in comms) == [None, None]


@one_loop
async def test_one_grow_admits_a_newcomer_that_came_while_the_loop_was_blocked(monkeypatch):
    monkeypatch.setattr(door, "_KNOCKING_SECONDS", 30)
    body = """
        from aiocomm.transports.wireup import HandshakeLink
        receive = HandshakeLink.receive
        HandshakeLink.receive = lambda link: (os.write(1, b"."), receive(link))[1]
        async with aiocomm.join(INVITATION) as comm:
            await comm.barrier()
    """
    async with world(1) as [comm], peer_process(body, INVITATION=comm.invitation) as newcomer:
        newcomer._process.stdout.read(1)
        async with await comm.grow() as grown:
            await grown.barrier()


@one_loop
async def test_a_stopped_newcomer_is_passed_over_and_admitted_later(monkeypatch):
    body = "async with aiocomm.join(INVITATION) as comm: await comm.barrier()"
    async with world(1) as [comm], peer_process(body, INVITATION=comm.invitation) as newcomer:
        await until(lambda: visitors(comm))
        newcomer.kill(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(door, "ANSWER_SECONDS", 0.05)
            assert await comm.grow() is None
        newcomer.kill(signal.SIGCONT)
        async with await comm.grow(1) as grown:
            await grown.barrier()


async def test_an_invitation_outlives_shrink_grow_and_all_but_one_of_its_ranks():
    async with world(3) as comms:
        invitation = comms[0].invitation
        await comms[0].__aexit__(OSError, None, None)
        await comms[2].close()
        async with await comms[1].shrink() as alone, knocking(invitation) as [task]:
            await comms[1].close()
            async with await alone.grow(1) as pair, knocking(invitation) as tasks:
                await alone.close()
                await check_grows([pair, await task], tasks, 1)


async def test_a_job_goes_on_with_newcomers_alone():
    async with world(1) as [founder], knocking(founder.invitation) as [task]:
        await (await founder.grow(1)).close()
        await founder.close()
        async with await (await task).shrink() as alone, knocking(alone.invitation) as tasks:
            assert alone.joined
            await check_grows([alone], tasks, 1)


async def test_each_part_of_a_split_admits_only_its_own_newcomers():
    async with (
        world(4) as comms,
        closing(await results(c.split(c.rank % 2) for c in comms)) as parts,
    ):
        even, odd = parts[::2], parts[1::2]
        async with knocking(odd[0].invitation, 1, odd) as tasks:
            assert await results(comm.grow() for comm in [*comms, *even]) == [None] * 6
            await check_grows(odd, tasks)


@pytest.mark.parametrize("head_start", range(0, 40, 4))
async def test_two_groups_that_want_one_newcomer_do_not_both_get_it(head_start):
    async with (
        world(2) as comms,
        knocking(comms[0].invitation) as [first],
        closing(await results(comm.grow(1) for comm in comms)) as grown,
    ):
        grown = [*grown, await first]
        async with knocking(comms[0].invitation, 1, comms) as [task]:
            growing = [comm.grow() for comm in grown]
            await turns(head_start)
            found = await results([*growing, *(comm.grow() for comm in comms)])
            async with closing([comm for comm in found if comm is not None]) as winners:
                await check_world([*winners, await task], len(winners))


@pytest.mark.parametrize("address", [None, "reserved"])
async def test_a_single_rank_without_a_launcher_can_grow(address):
    with reserved_address() as reserved:
        async with aiocomm.Communicator(0, 1, address and reserved) as comm:
            assert await comm.grow() is None
            async with knocking(comm.invitation, 2) as tasks:
                await check_grows([comm], tasks, 2)


@pytest.mark.parametrize("guard", ["nothing", "token", "tls"])
async def test_a_job_at_a_plain_address_can_grow(guard, tmp_path):
    tls = {"tls": certificates(tmp_path)()} if guard == "tls" else {}
    options = {"token": "sesame"} if guard == "token" else tls
    with reserved_address() as address:
        comms = [aiocomm.Communicator(rank, 2, address, **options) for rank in range(2)]
        async with closing(await results(comm.__aenter__() for comm in comms)):
            if tls:
                with pytest.raises(AuthenticationError, match="TLS"):
                    await aiocomm.join(comms[0].invitation).__aenter__()
            async with knocking(comms[0].invitation, **tls) as tasks:
                await check_grows(comms, tasks, 1)


async def test_a_newcomers_handlers_can_be_registered_before_it_is_admitted():
    async with world(1) as [comm]:
        newcomer = aiocomm.join(comm.invitation)
        newcomer.worker.register("double", lambda x: 2 * x)
        with pytest.raises(StateError, match="admitted"):
            _ = newcomer.rank
        async with closing(await results([comm.grow(1), newcomer.__aenter__()])) as (grown, _):
            assert await grown.endpoint(1).call("double", 4) == 8
            assert comm.worker.statistics().unaccepted_endpoints == 0


@pytest.mark.parametrize("counts", [(1, 2), (None, 1)])
async def test_ranks_that_differ_on_the_count_are_told(counts):
    async with world(2) as comms:
        await errors(map(aiocomm.Communicator.grow, comms, counts), MismatchError, "count=1")


@every_placement
async def test_grow_beside_another_collective_is_a_mismatch(placement):
    async with world(2, placement) as comms:
        calls = comms[0].grow(), comms[1].allreduce(np.zeros(1, np.uint8), "max")
        await errors(calls, MismatchError, "called grow", "called allreduce")


@pytest.mark.parametrize(
    ("count", "kind"), [(0, ValueError), (-1, ValueError), (1.0, TypeError), (True, TypeError)]
)
async def test_a_bad_count_is_refused_at_the_call(count, kind):
    async with world(1) as [comm]:
        with pytest.raises(kind, match="count"):
            comm.grow(count)
        assert await comm.grow() is None


@one_loop
@pytest.mark.parametrize("count", [None, 1])
@pytest.mark.parametrize("delay", range(0, 60, 3))
async def test_cancelling_at_any_moment_leaves_one_world(delay, count):
    async with world(2) as comms, knocking(comms[0].invitation, 1, comms) as [task]:
        growing = [comm.grow(count) for comm in comms]
        await turns(delay)
        growing[1].cancel()
        found = await outcomes(growing)
        grown = [each for each in found if isinstance(each, aiocomm.Communicator)]
        async with closing(grown):
            if grown:
                assert (await task).world_size == 3
                return
        assert isinstance(found[0], AbortedError)
        async with closing(await results(comm.shrink() for comm in comms)) as shrunk:
            await check_grows(shrunk, [task], 1)


@one_loop
@pytest.mark.parametrize("delay", range(0, 60, 4))
async def test_a_newcomer_that_gives_up_at_any_moment_breaks_nothing(delay):
    async with world(2) as comms, knocking(comms[0].invitation, 1, comms) as [task]:
        growing = [comm.grow() for comm in comms]
        await turns(delay)
        task.cancel()
        found = await results(growing)
        async with closing([comm for comm in found if comm is not None]) as grown:
            assert len(grown) in (0, 2)
        assert await results(comm.allreduce(1) for comm in comms) == [2, 2]


@pytest.mark.parametrize("delay", range(0, 40, 5))
async def test_leaving_with_an_error_ends_a_grow(delay):
    async with world(2) as comms, knocking(comms[0].invitation, 1, comms):
        growing = [comm.grow() for comm in comms]
        await turns(delay)
        await comms[0].__aexit__(OSError, None, None)
        for outcome in await outcomes(growing):
            if isinstance(outcome, aiocomm.Communicator):
                await outcome.close()
            else:
                assert isinstance(outcome, AbortedError | PeerFailedError)


async def test_closing_a_newcomer_ends_its_wait():
    async with world(1) as [comm]:
        newcomer = aiocomm.join(comm.invitation)
        entering = asyncio.create_task(newcomer.__aenter__())
        await until(lambda: visitors(comm))
        await newcomer.close()
        await errors([entering], StateError, "closed")


async def test_a_newcomer_that_cannot_reach_a_member_does_not_get_it_thrown_out():
    async with world(3) as comms:
        newcomer = aiocomm.join(comms[0].invitation)
        entering = asyncio.create_task(newcomer.__aenter__())
        await until(lambda: visitors(comms[0]))
        newcomer._job.record_failure(1, "a firewall is in the way")
        assert await results(comm.grow() for comm in comms) == [None] * 3
        await errors([entering], PeerFailedError, "takes this rank for failed")
        assert await results(comm.allreduce(1) for comm in comms) == [3] * 3


# Invitations.


async def test_a_stale_invitation_is_a_clear_error():
    async with world(2) as comms:
        invitation = comms[0].invitation
        async with knocking(invitation, 1, comms) as tasks:
            await results(comm.close() for comm in comms)
            await errors(tasks, PeerFailedError, "stale")
    await errors([aiocomm.join(invitation).__aenter__()], PeerFailedError, "stale")


async def test_a_wrong_invitation_disturbs_no_member_and_shows_no_secret(caplog):
    caplog.set_level(logging.DEBUG)
    async with world(2) as comms:
        text = comms[0].invitation
        real = Invitation.parse(text)
        attempts = [
            (Invitation(b"guess", real.key, real.addresses), {}, AuthenticationError, "token"),
            (Invitation(None, real.key, real.addresses), {}, AuthenticationError, "token"),
            (Invitation(real.token, bytes(16), real.addresses), {}, PeerFailedError, "stale"),
            (real, {"reproducible": True}, MismatchError, "reproducible=False"),
        ]
        shown = [repr(real), repr(comms), repr(comms[0].worker)]
        for invitation, options, kind, phrase in attempts:
            newcomer = aiocomm.join(invitation.encode(), **options)
            shown += map(repr, [newcomer, *await errors([newcomer.__aenter__()], kind, phrase)])
        for misuse in (aiocomm.Address.parse, lambda text: aiocomm.Communicator(0, 2, text)):
            with pytest.raises(ConfigError, match=r"aiocomm\.join") as caught:
                misuse(text)
            shown.append(str(caught.value))
        assert await results(comm.grow() for comm in comms) == [None, None]
    for secret in (text[30:50], real.token.decode(), real.key.hex(), repr(real.key)):
        assert secret not in "".join(shown) + caplog.text


async def test_an_invitation_may_be_pasted_in_any_case_and_wrapped():
    async with world(1) as [comm]:
        text = comm.invitation
        pasted = f"\ufeff {text[:70].upper()}\r\n  {text[70:]}\r\n"
        assert Invitation.parse(pasted) == Invitation.parse(text.encode()) == Invitation.parse(text)


async def test_text_that_is_no_invitation_is_refused_and_not_quoted():
    async with world(1) as [comm]:
        text = comm.invitation
    flipped = text[:40] + "ab"[text[40] == "a"] + text[41:]
    for bad, phrase in [
        *((each, "damaged") for each in (text[:-3], flipped, text + "é", text + "a" * (1 << 27))),
        *((each, "not an invitation") for each in ("", text[5:], "secret@127.0.0.1:7000")),
        (None, "NoneType"),
    ]:
        with pytest.raises(ConfigError, match=phrase) as caught:
            aiocomm.join(bad)
        assert text[30:40] not in str(caught.value) and "secret" not in str(caught.value)
