"""`aiocomm status` says who waits for whom, whatever the processes are doing."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import textwrap

import pytest

import aiocomm
from aiocomm._system.linux import processes
from aiocomm.core.insight import reporting
from tests.cli.test_run import (  # noqa: F401  (`launch` is a fixture)
    AIOCOMM,
    PRELUDE,
    finish,
    launch,
    read_pids,
    wait_until,
)
from tests.collectives.network import Network
from tests.collectives.worlds import one_loop, results
from tests.support import peer_process, until

JOB = """
import asyncio, ctypes, re, aiocomm

def load_batch():
    {stall}  # here

async def fetch():
    await asyncio.sleep(600)  # there

async def main():
    {before}
    async with aiocomm.init() as comm:
        await comm.barrier()
        print(os.getpid())
        {during}
        await comm.allreduce(1)

asyncio.run(main())
"""


def line_of(mark):
    lines = (PRELUDE + JOB).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


def status(pid, *flags, prefix=()):
    command = [*prefix, *AIOCOMM, "status", str(pid), *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def told(pid, verdict, *flags, prefix=()):
    """Ask until the first line is `verdict`, in which N stands for any number."""
    pattern = re.escape(verdict).replace("N", r"[\d.]+")
    for _ in range(20):
        found = status(pid, *flags, prefix=prefix)
        first = found.stdout.partition("\n")[0]
        if re.fullmatch(pattern, json.loads(found.stdout)["verdict"] if flags else first):
            assert (found.returncode, found.stderr) == (0, "")
            return found.stdout
    pytest.fail(found.stdout + found.stderr)


@pytest.fixture
def job(launch):  # noqa: F811
    def start(stall="pass", before="", during="rank == 2 and load_batch()", printing=3):
        launcher = launch(JOB.format(stall=stall, before=before, during=during), "-n3", "job.py")
        return launcher, read_pids(launcher, printing)

    return start


@pytest.mark.parametrize(
    ("stall", "ending"),
    [
        ("time.sleep(600)", ""),
        ("while True: pass", ""),
        ("ctypes.CDLL(None).sleep(600)", ""),
        ("ctypes.PyDLL(None).sleep(600)", ", and holds the GIL"),
        ("re.match('(a*)*b', 'a' * 99)", ", and holds the GIL"),
    ],
)
def test_the_verdict_names_the_rank_and_its_line(job, stall, ending):
    launcher, _ = job(stall)
    where = f"load_batch (job.py:{line_of('here')}){ending}"
    text = told(launcher.pid, f"allreduce #N has waited N s for rank 2, which is in {where}")
    assert re.findall(r"^rank (\d) \(process", text, re.MULTILINE) == ["0", "1", "2"]
    assert len(re.findall(r"pending +allreduce #\d+, ", text)) == 2
    assert "shm: rank" in text and "token" not in text


def test_any_rank_can_be_asked_about_one_that_awaits_something_else(job):
    _, pids = job(during="rank == 2 and await fetch()")
    where = f"fetch (job.py:{line_of('there')})"
    for pid in pids:
        told(pid, f"allreduce #N has waited N s for rank 2, which is in {where}")


def test_a_stopped_rank_is_named_and_the_job_goes_on_afterwards(job):
    launcher, pids = job("os.kill(os.getpid(), signal.SIGSTOP)")
    text = told(launcher.pid, "allreduce #N has waited N s for rank 2, which is stopped", "--json")
    states = {each["title"]: each["state"] for each in json.loads(text)["processes"]}
    assert states == {"rank 0": "running", "rank 1": "running", "rank 2": "stopped"}
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert finish(launcher) == (0, [], [])


def test_a_wrong_tag_is_pointed_out(job):
    during = "await (comm.recv(1, tag=5) if rank == 0 else comm.send(1, 0, tag=6)); await fetch()"
    launcher, _ = job(during=during)
    where = f"fetch (job.py:{line_of('there')})"
    verdict = f"recv with tag 5 on rank 0 has waited N s for rank 1, which is in {where}"
    text = told(launcher.pid, f"{verdict}; unread tags from rank 1: 6")
    assert "1 with tag 6 from rank 2" in text


def test_a_rank_that_has_not_reached_the_rendezvous_is_named(job):
    launcher, _ = job("time.sleep(600)", before="rank == 1 and load_batch()", printing=0)
    told(launcher.pid, "the rendezvous has waited N s for rank 1, which has no open worker")


def test_asking_a_busy_job_over_and_over_does_it_no_harm(job, tmp_path):
    during = """while await comm.allreduce(not os.path.exists("stop"), "min"):
            await comm.sendrecv(bytes(rank << 18), (rank + 1) % 3, (rank - 1) % 3)"""
    launcher, pids = job(during=during)
    for pid in pids * 50:
        with socket.socket(socket.AF_UNIX) as asker, asker.makefile("rb") as stream:
            asker.connect(reporting.address_of(processes.pid_namespace(), pid))
            stream.read(int.from_bytes(stream.read(4), "little"))
            assert len(json.loads(stream.readline())["workers"]) == 1
    (tmp_path / "stop").touch()
    assert finish(launcher) == (0, [], [])


@one_loop
async def test_a_server_shows_its_handlers_and_a_peers_text_stays_text():
    body = r"""
        async with aiocomm.Worker() as worker:
            worker.register("\x1b[2Jwait\n", asyncio.Event().wait)
            print(await worker.listen())
            await asyncio.sleep(600)
    """
    async with peer_process(body) as server, aiocomm.Worker() as worker:
        address = await server.line()
        await asyncio.to_thread(told, server.pid, "nothing has waited for as long as N s")
        endpoint = await worker.connect(address)
        call = endpoint.call("\x1b[2Jwait\n")
        await asyncio.sleep(0.3)
        text = (await asyncio.to_thread(status, server.pid)).stdout
        call.cancel()
    assert text.startswith(rf"handler '\x1b[2Jwait\n' on process {server.pid} has run ")
    assert "0 calls, 0 errors, 1 running, 0 waiting" in text and "\x1b" not in text


@one_loop
async def test_a_function_name_cannot_steer_the_terminal():
    body = r"""
        async with aiocomm.Worker():
            exec(compile("print(); input()", "\x1b]0;ü\n", "exec"))
    """
    async with peer_process(body) as process:
        await process.line()
        where = r"<module> (\x1b]0;ü\n:1)"
        told(process.pid, f"process N is in {where}, and its event loop does not run")


@one_loop
async def test_a_rank_on_another_machine_is_named():
    body = """
        async with aiocomm.Communicator(RANK, 3, ADDRESS, token="a shared secret") as comm:
            print()
            RANK == 1 and input()
            await comm.barrier()
    """
    with Network(3) as network:
        async with contextlib.AsyncExitStack() as stack:
            ranks = [
                await stack.enter_async_context(
                    peer_process(body, prefix=prefix, RANK=rank, ADDRESS=Network.ADDRESS)
                )
                for rank, prefix in enumerate(network.prefixes)
            ]
            await results(rank.line() for rank in ranks)
            verdict = "barrier #N has waited N s for rank 1, which is on another machine"
            told(ranks[2].pid, verdict, prefix=network.prefixes[2])


def test_what_cannot_be_asked_is_a_clear_error():
    with subprocess.Popen(["sleep", "600"]) as sleeper:
        found = status(sleeper.pid)
        sleeper.kill()
    assert found.returncode == 1 and "has an open worker" in found.stderr
    assert f"there is no process {sleeper.pid}" in status(sleeper.pid).stderr
    assert status("train.py").returncode == 2


@one_loop
@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
async def test_only_the_same_user_may_ask():
    body = """
        import socket
        from aiocomm.cli import main
        from aiocomm.status import asking
        os.setuid(65534)
        with socket.socket(socket.AF_UNIX) as asker:
            asker.connect(ADDRESS)
            print(asker.recv(1))
        try:
            await asking.ask_around(PID)
        except aiocomm.ConfigError as error:
            print(error)
    """
    address = reporting.address_of(processes.pid_namespace(), os.getpid())
    async with aiocomm.Worker(), peer_process(body, ADDRESS=address, PID=os.getpid()) as stranger:
        assert await stranger.line() == "b''"
        assert "belongs to another user" in await stranger.line()


@one_loop
async def test_after_a_fork_each_process_answers_for_itself_and_python_does_not_warn():
    body = """
        import warnings
        async def child():
            async with aiocomm.Worker() as worker:
                print(os.getpid(), f"{worker.uid:016x}")
                await asyncio.to_thread(input)

        async with aiocomm.Worker() as worker:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if not os.fork():
                    asyncio.run(child())
                    os._exit(0)
            print(os.getpid(), f"{worker.uid:016x}", *caught)
            await asyncio.sleep(600)
    """
    async with peer_process(textwrap.dedent(body)) as parent:
        expected = {await parent.line(), await parent.line()}
        found = json.loads(status(parent.pid, "--json").stdout)["processes"]
        parent.tell()
    uids = {each["pid"]: [worker["uid"] for worker in each["workers"]] for each in found}
    assert {f"{pid} {' '.join(each)}" for pid, each in uids.items()} == expected


async def test_the_thread_lasts_only_as_long_as_a_worker_is_open():
    def threads():
        return set(os.listdir("/proc/self/task"))

    before = threads()
    async with aiocomm.Worker(), aiocomm.Worker():
        [responder] = threads() - before
    await until(lambda: responder not in threads())
