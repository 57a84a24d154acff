"""A server with a checkpoint directory stops and starts in this process."""

import asyncio
import contextlib
import errno
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocomm
from aiocomm.checkpoints import tensor_file
from aiocomm.federated import FederatedServer, checkpoint, wire
from tests.federated.helpers import arrived, each, party, pass_deadline, restartable
from tests.support import turns, until

LARGE = 100_000


def files(directory):
    return sorted(directory.glob("*.safetensors"))


async def test_parties_that_wait_carry_on_after_a_restart(tmp_path, transport):
    async with restartable(tmp_path, transport=transport) as (site, (first, second, third)):
        waiting = asyncio.gather(first.average(3.0), second.average(6.0))
        await arrived(site.server, 0, 1)
        await site.restart()
        assert (await third.average(0.0), await waiting) == (3.0, [3.0, 3.0])
        await site.restart()
        assert await each([first, second, third], lambda c: c.allreduce(1)) == [3] * 3
        assert first.round == 2


async def test_every_kind_of_outcome_is_replayed_to_a_party_that_starts_anew(tmp_path):
    x = np.arange(LARGE, dtype=np.float32)
    calls = [
        lambda c: c.allreduce(x[:0]),
        lambda c: c.barrier(),
        lambda c: c.broadcast({"text": b"bytes"}),
        lambda c: c.allgather(x[: c.rank]),
        lambda c: c.allreduce(x),
    ]
    async with restartable(tmp_path, 2) as (site, parties):
        model, _ = await each(parties, lambda c: c.average({"w": x * c.rank, 5: [1]}))
        results = [(await each(parties, call))[1] for call in calls]
        await site.restart()
        await until(lambda: all(c._client.connection.is_up for c in parties))
        await parties[1].close()
        await site.restart()
        waiting = parties[0].allreduce(1)
        await arrived(site.server, 0)
        async with party(site.server, 1, 2) as again:
            np.testing.assert_equal(await again.latest(), model)
            for call, result in zip(calls, results, strict=True):
                np.testing.assert_equal(await call(again), result)
            assert (await again.allreduce(1), await waiting, again.round) == (2, 2, 7)


async def test_a_latecomer_gets_the_saved_failure_and_the_saved_average(tmp_path):
    async with restartable(tmp_path, 2, quorum=1) as (site, (first, late)):
        for call in first.barrier, lambda: first.average(1.0), lambda: first.average(2.0):
            request = call()
            await arrived(site.server, 0)
            pass_deadline(site.server)
            with contextlib.suppress(TimeoutError):
                await request
        await site.restart()
        with pytest.raises(TimeoutError, match="without rank 1"):
            await late.barrier()
        assert await late.average(100.0) == 2.0
        await site.restart()
        assert await each([first, late], lambda c: c.allreduce(1)) == [2, 2]


@pytest.mark.parametrize("server_too", [True, False])
async def test_a_job_outlives_the_crash_of_all_its_parties(tmp_path, server_too):
    async with restartable(tmp_path, 2) as (site, parties):
        await each(parties, lambda c: c.average(4.0))
        for comm in parties:
            await comm.__aexit__(RuntimeError, None, None)
        if server_too:
            await site.restart()
        async with party(site.server, 0, 2) as first, party(site.server, 1, 2) as second:
            assert await each([first, second], lambda c: c.latest()) == [4.0, 4.0]
            assert await each([first, second], lambda c: c.allreduce(1)) == [2, 2]
            assert first.round == 2


async def test_a_finished_job_is_not_resumed(tmp_path):
    for size in (2, 2, 1):
        async with restartable(tmp_path, size) as (_, parties):
            assert await parties[0].latest() is None
            await each(parties, lambda c: c.average(np.ones(LARGE)))
            assert parties[0].round == 1
    [only] = files(tmp_path)
    assert only.stat().st_size < 1000


async def test_no_answer_leaves_before_its_checkpoint_is_written(tmp_path, monkeypatch):
    is_writing, may_write, write = threading.Event(), threading.Event(), tensor_file.write

    def slow_write(*arguments):
        is_writing.set()
        may_write.wait(60)
        write(*arguments)

    async with restartable(tmp_path, 1) as (_, [comm]):
        monkeypatch.setattr(tensor_file, "write", slow_write)
        request = comm.average(1.0)
        await until(is_writing.is_set)
        await turns(200)
        assert not request.done()
        may_write.set()
        assert await request == 1.0


async def test_a_party_joins_again_if_the_server_dies_before_the_welcome(tmp_path, monkeypatch):
    async with restartable(tmp_path, 1) as (site, [first]):
        await first.close()
        never, is_waiting = asyncio.Event(), asyncio.Event()

        async def hang():
            is_waiting.set()
            await never.wait()

        monkeypatch.setattr(site.server._coordinator.saver, "wait_until_saved", hang)
        joining = asyncio.create_task(party(site.server, 0, 1).__aenter__())
        await is_waiting.wait()
        await site.restart()
        comm = await joining
        assert await comm.allreduce(1) == 1
        await comm.close()


async def test_a_full_disk_is_an_error_and_the_round_is_not_lost(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with restartable(tmp_path, 2) as (_, parties):
        with monkeypatch.context() as patch:
            patch.setattr(tensor_file, "write", fail)
            for error in await each(parties, lambda c: c.allreduce(1 + c.rank)):
                assert isinstance(error, OSError)
                assert "No space left" in str(error)
        assert await each(parties, lambda c: c.allreduce(1 + c.rank)) == [3, 3]
        assert parties[0].round == 1


def fail_next_write(monkeypatch):
    write = tensor_file.write

    def fail(*_):
        monkeypatch.setattr(tensor_file, "write", write)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_file, "write", fail)


async def test_a_queued_call_never_gets_the_result_of_one_that_was_not_saved(tmp_path, monkeypatch):
    async with restartable(tmp_path, 1) as (_, [comm]):
        fail_next_write(monkeypatch)
        for request in [comm.allreduce(1), comm.allreduce(20)]:
            with pytest.raises(OSError, match="No space left"):
                await request
        assert await asyncio.gather(comm.allreduce(1), comm.allreduce(20)) == [1, 20]


async def test_a_call_whose_answer_broke_off_keeps_its_round_if_the_repeat_is_refused(
    tmp_path, monkeypatch
):
    async with restartable(tmp_path, 1) as (site, [comm]):
        receive = wire.receive

        async def break_off(endpoint, bodies, targets):
            if endpoint is comm._client.connection.endpoint:
                monkeypatch.setattr(wire, "receive", receive)
                fail_next_write(monkeypatch)
                site.server._coordinator.rounds.revision += 1  # as if another party had joined
                monkeypatch.setattr(site.server._coordinator.saver, "save_soon", lambda: None)
                raise aiocomm.PeerFailedError("the link broke")
            await receive(endpoint, bodies, targets)

        monkeypatch.setattr(wire, "receive", break_off)
        with pytest.raises(OSError, match="No space left"):
            await comm.allreduce(np.ones(LARGE))
        await comm.allreduce(np.ones(LARGE))
        assert comm.round == 1


async def test_a_large_result_is_written_once(tmp_path):
    async with restartable(tmp_path, 1) as (site, [comm]):
        for value in range(3):
            await comm.average(np.full(LARGE, value))
            [holder] = files(tmp_path)
        for _ in range(2):
            await comm.barrier()
            assert files(tmp_path)[:-1] == [holder]
            assert files(tmp_path)[-1].stat().st_size < 2000
            await site.restart()
        assert_array_equal(await comm.latest(), np.full(LARGE, 2))


@pytest.mark.parametrize("harm", ["flip", "truncate", "flip older", "remove older"])
async def test_a_damaged_checkpoint_is_refused_and_never_replaced_by_an_older(tmp_path, harm):
    async with restartable(tmp_path, 1) as (site, [comm]):
        await comm.average(np.ones(LARGE))
        await comm.allreduce(np.ones(10))
        await site.server.close()
    victim = files(tmp_path)[0 if "older" in harm else 1]
    data = victim.read_bytes()
    victim.write_bytes(data[:-1] if harm == "truncate" else data[:-1] + b"\xff")
    if "remove" in harm:
        victim.unlink()
    for _ in range(2):
        with pytest.raises(OSError, match="damaged"):
            await FederatedServer(1, checkpoint_dir=tmp_path).__aenter__()


async def test_a_directory_of_another_server_job_or_version_is_refused(tmp_path, monkeypatch):
    async def refusal(size):
        with pytest.raises(aiocomm.AiocommError) as caught:
            await FederatedServer(size, checkpoint_dir=tmp_path).__aenter__()
        return str(caught.value)

    async with restartable(tmp_path, 2) as (site, parties):
        assert "another server" in await refusal(2)
        await site.server.close()
        assert "world_size=2" in await refusal(3)
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "FORMAT", checkpoint.FORMAT._replace(version=2))
            await site.restart()
            await each(parties, lambda c: c.barrier())
            await site.server.close()
        assert "upgrade aiocomm" in await refusal(2)


@pytest.mark.parametrize("stage", ["start", "close"])
async def test_a_cancelled_start_or_close_frees_the_directory(tmp_path, stage):
    for delay in range(8):
        server = FederatedServer(1, checkpoint_dir=tmp_path)
        if stage == "close":
            await server.__aenter__()
        task = asyncio.create_task(server.__aenter__() if stage == "start" else server.close())
        await turns(delay)
        task.cancel()
        await asyncio.wait([task])
        await server.close()
    async with restartable(tmp_path, 1) as (_, [comm]):
        assert await comm.allreduce(1) == 1
