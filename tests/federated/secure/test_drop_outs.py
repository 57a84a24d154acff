"""Parties and the server go away at every step of a secure round."""

import asyncio
import errno
import itertools
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aiocomm
from aiocomm.checkpoints import tensor_file
from aiocomm.core import reconnecting
from aiocomm.federated import FederatedServer
from aiocomm.testing import FaultProxy
from tests.federated.helpers import arrived, each, federation, party, pass_deadline, restartable
from tests.federated.secure.gates import SECURE, STEPS, Gate, crash, pass_step_deadline
from tests.support import turns, until

VALUES = np.random.default_rng(0).standard_normal((7, 5000)).astype(np.float32)

at_every_step = pytest.mark.parametrize("step", STEPS)


def average(comm):
    return comm.average(VALUES[comm.rank], weight=1 + comm.rank)


async def check(requests, *ranks):
    expected = np.average(VALUES[list(ranks)], 0, [1 + rank for rank in ranks])
    for request in requests:
        assert_allclose(await request, expected, 0, 1e-6)


@at_every_step
async def test_a_quorum_goes_on_without_parties_that_crash(step, monkeypatch):
    async with federation(5, quorum=3, **SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, step, 1, 3), list(map(average, parties))
        await gate.reached()
        for rank in 1, 3:
            await crash(parties[rank], requests[rank])
        if step != "unmask":
            await pass_step_deadline(server, 1, 3)
        contributors = (0, 1, 2, 3, 4) if step == "unmask" else (0, 2, 4)
        await check(requests[::2], *contributors)
        assert parties[0].contributors == contributors


async def test_one_party_may_drop_at_each_step_of_the_same_round(monkeypatch):
    async with federation(7, quorum=4, **SECURE) as (server, parties):
        gates = [Gate(monkeypatch, step, 2 * index) for index, step in enumerate(STEPS[:3])]
        requests = list(map(average, parties))
        for index, gate in enumerate(gates):
            await gate.reached()
            await pass_step_deadline(server, 2 * index)
            gate.open()  # It was only slow, so its reply comes, and is ignored.
        await check(requests, 1, 3, 5, 6)


async def test_a_latecomer_gets_the_average_whenever_it_comes(monkeypatch):
    async with federation(5, quorum=3, **SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, "mask", 0), list(map(average, parties[:3]))
        await arrived(server, 0, 1, 2)
        pass_deadline(server)
        await gate.reached()
        requests.append(average(parties[3]))
        await arrived(server, 0, 1, 2, 3)
        gate.open()
        await check(requests, 0, 1, 2)
        await check([average(parties[4])], 0, 1, 2)
        await check(list(map(average, parties)), 0, 1, 2, 3, 4)


@at_every_step
async def test_too_few_parties_fail_the_round_and_the_job_goes_on(step, monkeypatch):
    async with federation(**SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, step, 1, 2), list(map(average, parties))
        await gate.reached()
        await pass_step_deadline(server, 1, 2)
        gate.open()
        for request in requests:
            with pytest.raises(TimeoutError, match=f"{step} step.* without ranks 1, 2"):
                await request
        await check(list(map(average, parties)), 0, 1, 2)


async def test_a_step_has_a_deadline(monkeypatch):
    async with federation(**SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, "advertise", 0, 1, 2), list(map(average, parties))
        await gate.reached()
        server._coordinator.attempt._timeout = 0.01
        for rank in 1, 2:
            requests[rank].cancel()
        gate.open()
        with pytest.raises(TimeoutError, match="advertise step"):
            await requests[0]


@at_every_step
@pytest.mark.parametrize("how", ["restart", "cancel", "leave"])
async def test_a_party_that_starts_anew_makes_its_call_again(step, how, monkeypatch):
    async with federation(**SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, step, 1, 2), list(map(average, parties))
        await gate.reached()
        requests[2].cancel()
        if how != "cancel":
            await parties[2].__aexit__(RuntimeError if how == "restart" else None, None, None)
            parties[2] = await party(server, 2, **SECURE).__aenter__()
        assert await parties[2].latest() is None
        requests[2] = average(parties[2])
        gate.open()
        await check(requests, 0, 1, 2)
        assert {comm.round for comm in parties} == {1}
        await parties[2].close()


async def test_a_call_may_be_cancelled_after_any_number_of_turns():
    async with federation(**SECURE) as (_, (fickle, *others)):
        for finished in itertools.count():
            waiting, request = list(map(average, others)), average(fickle)
            await turns(finished + finished**2 // 40)
            if not request.cancel():
                break
            await fickle.latest()
            if fickle.round == finished:
                waiting.append(average(fickle))
            await check(waiting, 0, 1, 2)
        await check([request, *waiting], 0, 1, 2)


async def test_a_party_that_is_cut_off_anywhere_is_counted_once(monkeypatch):
    monkeypatch.setattr(reconnecting, "_STABLE_SECONDS", 0)  # so that it does not back off
    async with (
        FederatedServer(3, **SECURE) as server,
        FaultProxy(server.address) as proxy,
        party(proxy, 0, **SECURE) as flaky,
        party(server, 1, **SECURE) as second,
        party(server, 2, **SECURE) as third,
    ):
        cuts = [*range(10, 1500, 90), 20_000, *range(41_200, 42_000, 90), 55_000]
        for cut_at in cuts:
            x = np.ones((3, 5000), np.float32)
            proxy.cut_after(cut_at)
            await each([flaky, second, third], lambda c, x=x: c.allreduce(x[c.rank], out=x[c.rank]))
            assert (x == 3).all()
        assert flaky.round == len(cuts)


@pytest.mark.parametrize("is_durable", [False, True])
async def test_one_server_runs_job_after_job(is_durable, tmp_path):
    async def work(rank):
        for job in range(3):
            async with party(server, rank, **SECURE) as comm:
                assert await comm.average(float(job)) == job
                assert comm.round == 1
                await turns(30 * rank)  # so that rank 0 is early for the next job

    directory = tmp_path if is_durable else None
    async with FederatedServer(3, checkpoint_dir=directory, **SECURE) as server:
        await asyncio.gather(*map(work, range(3)))


@at_every_step
async def test_a_round_survives_the_restart_of_the_server(step, monkeypatch, tmp_path):
    async with restartable(tmp_path, **SECURE) as (site, parties):
        gate, requests = Gate(monkeypatch, step, 1, 2), list(map(average, parties))
        await gate.reached()
        await stop_abruptly(site.server)
        await site.restart()
        gate.open()
        await check(requests, 0, 1, 2)
        assert {comm.round for comm in parties} == {1}


@pytest.mark.parametrize("step", ["mask", "unmask"])
async def test_a_full_disk_does_not_cost_the_round(step, monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with restartable(tmp_path, **SECURE) as (_, parties):
        gate, requests = Gate(monkeypatch, step, 1, 2), list(map(average, parties))
        await gate.reached()
        with monkeypatch.context() as patch:
            patch.setattr(tensor_file, "write", fail)
            gate.open()
            for request in requests:
                with pytest.raises(OSError, match="No space left"):
                    await request
        await check(list(map(average, parties)), 0, 1, 2)
        assert {comm.round for comm in parties} == {1}


async def stop_abruptly(server):
    await server.__aexit__(RuntimeError, None, None)


async def test_a_restarted_server_unmasks_for_the_same_contributors(monkeypatch, tmp_path):
    async with restartable(tmp_path, 5, quorum=3, **SECURE) as (site, parties):
        drop, gate = Gate(monkeypatch, "mask", 4), Gate(monkeypatch, "unmask", 2, 3)
        requests = list(map(average, parties))
        await drop.reached()
        await pass_step_deadline(site.server, 4)
        await gate.reached()
        await stop_abruptly(site.server)
        await crash(parties[0], requests[0])
        await site.restart()
        drop.open()
        gate.open()
        await check(requests[1:], 0, 1, 2, 3)


async def test_a_party_does_not_help_twice_after_a_restart_from_an_old_copy(monkeypatch, tmp_path):
    live, old = tmp_path / "live", tmp_path / "old"
    async with restartable(live, **SECURE) as (site, parties):
        shutil.copytree(live, old)
        gate, requests = Gate(monkeypatch, "unmask", 1, 2), list(map(average, parties))
        await gate.reached()
        await until(lambda: 0 not in site.server._coordinator.attempt.questions)
        await stop_abruptly(site.server)
        shutil.rmtree(live)
        old.rename(live)
        await site.restart()
        gate.open()
        with pytest.raises(aiocomm.ProtocolError, match="has helped to unmask"):
            await requests[0]
        for request in requests[1:]:
            request.cancel()
        await asyncio.gather(*requests[1:], return_exceptions=True)


@at_every_step
async def test_stopping_the_server_fails_the_open_round(step, monkeypatch):
    async with federation(**SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, step, 1, 2), list(map(average, parties))
        await gate.reached()
        asyncio.get_running_loop().call_soon(gate.open)
        await server.close()
        for request in requests:
            with pytest.raises(aiocomm.EndpointClosedError):
                await request


async def test_stopping_the_server_still_answers_a_party_whose_shares_came_last(monkeypatch):
    async with federation(**SECURE) as (server, parties):
        gate, requests = Gate(monkeypatch, "unmask", 2), list(map(average, parties))
        await check(requests[:2], 0, 1, 2)
        await gate.reached()
        asyncio.get_running_loop().call_soon(gate.open)
        await server.close()
        await check(requests[2:], 0, 1, 2)
