"""`aiocomm run --max-restarts` replaces failed ranks, whose `init` then joins the job."""

import pytest

from tests.cli.test_run import finish, launch  # noqa: F401  (a fixture)

JOB = """
    import asyncio, aiocomm
    from pathlib import Path

    def is_first_time(name=""):
        mark = Path(f"{rank}{name}.mark")
        return not mark.exists() and not mark.touch()

    async def main():
        {before}
        comm = await aiocomm.init().__aenter__()
        size = comm.world_size
        while True:
            try:
                if comm.world_size == size:
                    await comm.barrier()
                    {during}
                    print(sorted(await comm.allgather((rank, comm.joined))))
                    return await comm.close()
                healed = await comm.grow(size - comm.world_size)
            except (aiocomm.PeerFailedError, aiocomm.AbortedError):
                {on_failure}
                healed = await comm.shrink()
            await comm.close()
            comm = healed

    asyncio.run(main())
"""


@pytest.fixture
def run(launch):  # noqa: F811
    def run(size, restarts, before="", during="", on_failure=""):
        source = JOB.replace("{before}", before).replace("{during}", during)
        source = source.replace("{on_failure}", on_failure)
        status, out, err = finish(
            launch(source, f"-n{size}", f"--max-restarts={restarts}", "job.py")
        )
        notes = [line.removeprefix("aiocomm: ") for line in err if line.startswith("aiocomm: ")]
        return status, [line.decode()[4:] for line in out], notes

    return run


@pytest.mark.parametrize("victims", [[0], [2], [0, 1]])
def test_a_replacement_joins_and_the_job_ends_well(run, victims):
    during = f"rank in {victims} and is_first_time() and os.kill(os.getpid(), 9)"
    status, out, notes = run(3, 2, during=during)
    assert (status, out) == (0, [str([(rank, rank in victims) for rank in range(3)])] * 3)
    assert sorted(note.partition(" (")[0] for note in notes) == [
        f"rank {rank} was killed by SIGKILL; replacing it" for rank in victims
    ]


def test_a_replacement_finds_a_job_whose_founders_are_all_gone(run):
    during = (
        "comm.rank == 0 and not comm.joined and is_first_time() and os.kill(os.getpid(), 9); "
        "await comm.barrier(); "
        "comm.rank == 0 and rank == 0 and is_first_time('again') and os.kill(os.getpid(), 9)"
    )
    assert run(2, 3, during=during)[:2] == (0, ["[(0, True), (1, True)]"] * 2)


def test_the_replacement_of_a_rank_that_never_entered_is_a_founder(run):
    status, out, [note] = run(2, 1, before="assert rank == 0 or not is_first_time(), 'no disk'")
    assert (status, out) == (0, ["[(0, False), (1, False)]"] * 2)
    assert note.startswith("rank 1 exited with status 1: AssertionError: no disk; replacing it")


@pytest.mark.parametrize("size", [1, 3])
def test_a_job_that_does_not_heal_is_founded_anew(run, size):
    during = "rank == 0 and is_first_time() and os._exit(3)"
    status, out, notes = run(size, size, during=during, on_failure="raise")
    assert (status, out) == (0, [str([(rank, False) for rank in range(size)])] * size)
    assert len(notes) == size


def test_a_failure_beyond_the_limit_gives_the_exit_status(run):
    status, out, notes = run(
        2,
        1,
        during="rank == 1 and os._exit(7)",
        on_failure="size -= comm.world_size == 2 and not is_first_time()",
    )
    assert (status, out) == (7, ["[(0, False)]"])
    assert notes[1:] == ["rank 1 exited with status 7"]


def test_a_replacement_that_comes_too_late_is_told_and_not_replaced(run):
    status, _, notes = run(
        2, 5, during="rank == 1 and os._exit(7)", on_failure="return await comm.close()"
    )
    assert status == 1 and len(notes) == 2
    assert notes[1].endswith("the job ended before it had admitted the new rank 1")


def test_no_restarts_still_keeps_going(run):
    status, out, _ = run(2, 0, during="rank == 1 and os._exit(7)", on_failure="size = 1")
    assert (status, out) == (7, ["[(0, False)]"])
