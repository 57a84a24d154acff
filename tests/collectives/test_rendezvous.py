"""How ranks learn their place and find each other."""

import asyncio
import logging
import socket

import pytest

import aiocomm
from aiocomm import AuthenticationError, Communicator, ConfigError, PeerFailedError, StateError
from aiocomm.collectives.rendezvous.environment import _LAUNCHERS
from aiocomm.collectives.rendezvous.launchers import unsupported
from aiocomm.collectives.rendezvous.server import _Rendezvous
from tests.collectives.worlds import (
    errors,
    one_loop,
    outcomes,
    rendezvous,
    reserved_address,
    results,
)
from tests.support import until


async def join(rank, size, address, value=1, **options):
    async with Communicator(rank, size, address, **options) as comm:
        return await comm.allreduce(value)


@pytest.fixture
def environment(monkeypatch):
    places = [name for launcher in _LAUNCHERS for name in launcher[:2]]
    places += [*unsupported._SIZES, *unsupported._RANKS]
    for name in [*places, "AIOCOMM_ADDRESS", "MASTER_ADDR", "MASTER_PORT", "SLURM_STEP_ID"]:
        monkeypatch.delenv(name, raising=False)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(("rank", "size"), [(0, 0), (-1, 2), (2, 2), (0, 1 << 40)])
def test_an_impossible_place_is_refused_by_the_constructor(rank, size):
    with pytest.raises(ValueError, match="must be from"):
        Communicator(rank, size, "127.0.0.1:1")


def test_the_place_reads_back_with_no_server_running():
    comm = Communicator(3, 6, "127.0.0.1:1")
    assert (comm.rank, comm.world_size, comm.is_distributed) == (3, 6, True)
    assert not Communicator(0, 1).is_distributed
    assert comm.failed_ranks == set() and comm.parent_ranks is None
    with pytest.raises(StateError, match="async with"):
        comm.barrier()


async def test_several_ranks_need_an_address_with_a_port():
    await errors([join(0, 2, None)], ConfigError, "unique_id")
    with pytest.raises(ConfigError, match="port 0"):
        Communicator(0, 2, "127.0.0.1:0")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
async def test_ranks_connect_through_a_unique_id(host, transport):
    if host == "::1" and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    async with rendezvous(host) as address:
        ranks = [join(rank, 3, address, shared_memory=transport == "shm") for rank in range(3)]
        assert await results(ranks) == [3, 3, 3]


async def test_rank_0_may_come_last_to_a_host_and_port_that_is_used_again():
    with reserved_address() as address:
        for _ in range(3):
            early = asyncio.gather(join(1, 3, address), join(2, 3, address))
            await asyncio.wait([early], timeout=0.02)
            assert await results([join(0, 3, address), early]) == [3, [3, 3]]


async def test_two_jobs_on_one_machine_stay_apart():
    async with rendezvous() as first, rendezvous() as second:
        jobs = [(first, 1), (second, 10)]
        ranks = [join(rank, 2, address, value) for rank in range(2) for address, value in jobs]
        assert await results(ranks) == [2, 20, 2, 20]


async def test_a_rank_of_another_job_is_refused_and_spoils_nothing():
    with reserved_address() as address:
        host = asyncio.create_task(join(0, 2, address, token="the first job"))
        await errors([join(1, 2, address, token="the second job")], AuthenticationError)
        assert await results([host, join(1, 2, address, token="the first job")]) == [2, 2]


async def test_two_ranks_that_claim_one_number_are_told_so():
    async with rendezvous() as address:
        await errors((join(1, 2, address) for _ in range(2)), ConfigError, "claim to be rank 1")


async def test_two_hosts_of_one_rendezvous_are_told_so():
    with reserved_address() as address:
        await errors((join(0, 2, address) for _ in range(2)), ConfigError, "claim to be rank 0")


async def test_ranks_that_differ_on_the_world_size_are_told_so():
    with reserved_address() as address:
        ranks = [join(0, 2, address), join(1, 3, address)]
        await errors(ranks, ConfigError, "world size", "0 says 2", "1 says 3")


async def test_ranks_that_differ_on_reproducible_are_told_so():
    async with rendezvous() as address:
        ranks = [join(rank, 2, address, reproducible=bool(rank)) for rank in range(2)]
        await errors(ranks, aiocomm.MismatchError, "reproducible=True")


@one_loop
async def test_a_rendezvous_that_times_out_names_who_is_missing():
    with reserved_address() as address:
        ranks = [join(0, 4, address, timeout=2), join(2, 4, address)]
        await errors(ranks, TimeoutError, "ranks 1, 3 had not joined")


async def test_a_rank_that_quits_the_rendezvous_fails_it_for_those_who_come_later(monkeypatch):
    gatherings = []
    enter = _Rendezvous.enter

    def spy(self, *record):
        gatherings.append(self)
        enter(self, *record)

    monkeypatch.setattr(_Rendezvous, "enter", spy)
    async with rendezvous() as address:
        quitter = asyncio.create_task(join(1, 2, address))
        await until(lambda: gatherings)
        quitter.cancel()
        await outcomes([quitter])
        await until(gatherings[0].outcome.done)
        [error] = await errors([join(0, 2, address)], PeerFailedError, "rank 1 failed")
        assert error.rank == 1


async def test_the_secret_is_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    async with rendezvous() as address:
        secret, _, place = address.partition("@")
        shown = await errors([join(0, 2, f"{secret[::-1]}@{place}")], AuthenticationError)
        for damaged in (address + "x", address.encode(), f"{secret}@", (address, 1)):
            with pytest.raises(ConfigError) as caught:
                Communicator(0, 2, damaged)
            shown.append(caught.value)
        async with aiocomm.Worker() as worker:
            shown += await errors([worker.connect(address)], ConfigError)
        comms = [Communicator(rank, 2, address) for rank in range(2)]
        await results(comm.__aenter__() for comm in comms)
        shown += [comms[0], vars(comms[0]), vars(comms[0].worker), comms[0].endpoint(1)]
        await results(comm.close() for comm in comms)
    shown += await errors([join(0, 2, address, timeout=0.05)], TimeoutError)
    text = f"{shown!r} {caplog.text}"
    assert secret not in text and secret[::-1] not in text


async def test_init_without_a_launcher_is_a_world_of_one(environment):
    environment(SLURM_PROCID=0, SLURM_NTASKS=8)  # a batch script, not a step
    async with aiocomm.init(reproducible=True) as comm:
        assert (comm.rank, comm.world_size, comm.local_rank) == (0, 1, 0)
        assert comm.worker.get_option("reproducible")
        assert await comm.allreduce(2) == 2
        with pytest.raises(StateError, match="no address"):
            comm.worker.address  # noqa: B018 (it has nobody to listen for)


@pytest.mark.parametrize("step", [-5, -6, 0xFFFFFFFA])
def test_a_batch_script_or_sallocs_shell_is_no_step(environment, step):
    environment(SLURM_STEP_ID=step, SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_STEP_NUM_TASKS=2)
    assert aiocomm.init().world_size == 1
    environment(PMI_RANK=2, PMI_SIZE=3)
    assert aiocomm.init().world_size == 3


@pytest.mark.parametrize("allocation", [{}, {"SLURM_NTASKS": 1}, {"SLURM_NTASKS": 8}])
def test_a_steps_size_is_its_own_and_not_the_allocations(environment, allocation):
    environment(SLURM_STEP_ID=0, SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2, **allocation)
    environment(AIOCOMM_ADDRESS="127.0.0.1:1")
    assert aiocomm.init().world_size == 2


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}])
@pytest.mark.parametrize(("name", "alone"), [("PMIX_RANK", 0), ("PMI_ID", 0), ("FLUX_JOB_SIZE", 1)])
def test_an_unknown_launcher_of_several_ranks_is_refused(environment, step, name, alone):
    environment(SLURM_PROCID=0, **step, **{name: alone})
    assert aiocomm.init().world_size == 1
    environment(**{name: alone + 1})
    with pytest.raises(ConfigError, match=f"{name} is {alone + 1}.*set AIOCOMM_RANK"):
        aiocomm.init()
    environment(AIOCOMM_RANK=0, AIOCOMM_WORLD_SIZE=1)
    assert aiocomm.init().world_size == 1


async def test_a_pmi_port_that_speaks_something_else_is_named(environment):
    async def answer(reader, writer):
        await reader.readline()
        writer.write(b"\x1b[2Jhello\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        environment(PMI_ID=0, PMI_PORT=f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"PMI_PORT.*answered '\\x1b\[2Jhello"):
            await asyncio.to_thread(aiocomm.init)


def test_init_prefers_the_innermost_launcher(environment):
    environment(AIOCOMM_ADDRESS="127.0.0.1:1", SLURM_STEP_ID=0, MPI_LOCALNRANKS=1)
    for rank, (rank_name, size_name) in enumerate(
        [
            ("SLURM_PROCID", "SLURM_NTASKS"),
            ("PMI_RANK", "PMI_SIZE"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            ("RANK", "WORLD_SIZE"),
            ("AIOCOMM_RANK", "AIOCOMM_WORLD_SIZE"),
        ]
    ):
        environment(**{rank_name: rank, size_name: rank + 2})
        comm = aiocomm.init()
        assert (comm.rank, comm.world_size) == (rank, rank + 2)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"AIOCOMM_RANK": 0}, "AIOCOMM_WORLD_SIZE is not"),
        ({"AIOCOMM_RANK": "one", "AIOCOMM_WORLD_SIZE": 2}, "whole number"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "AIOCOMM_ADDRESS is not set"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost"}, "MASTER_PORT is not"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 0}, "from 1 to"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_ID": 0}, "NODELIST is not set"),
        ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}, "NODELIST is not set"),
        ({"RANK": 1, "MASTER_ADDR": "localhost"}, "WORLD_SIZE is not"),
        ({"PMI_PORT": "127.0.0.1:1"}, "PMI_ID is not"),
        ({"PMI_PORT": "127.0.0.1", "PMI_ID": 0}, "PMI_PORT=127.0.0.1 .*has no port"),
    ],
)
def test_init_names_the_variable_that_is_wrong(environment, variables, phrase):
    environment(**variables)
    with pytest.raises(ConfigError, match=phrase):
        aiocomm.init()


async def test_init_connects_at_the_address_in_the_environment(environment):
    async with rendezvous() as address:
        environment(AIOCOMM_RANK=1, AIOCOMM_WORLD_SIZE=2, AIOCOMM_ADDRESS=address)
        other = asyncio.create_task(join(0, 2, address))
        async with aiocomm.init() as comm:
            assert await comm.allreduce(5) == await other == 6
