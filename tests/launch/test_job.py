import asyncio
import os
import signal
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from aiocomm.errors import ConfigError
from aiocomm.launch import first_failure, run_job
from aiocomm.launch.output import LONGEST_LINE

ADDRESS = "dummy@127.0.0.1:1"
PRELUDE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['AIOCOMM_RANK'])\n"
STUBBORN = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid())
    time.sleep(600)
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


async def run(source, world_size=1, **keywords):
    lines = []
    exits = await run_job(python(source), world_size, ADDRESS, on_line=lines.append, **keywords)
    return exits, lines


def start(source, world_size, **keywords):
    lines = asyncio.Queue()
    job = run_job(python(source), world_size, ADDRESS, on_line=lines.put_nowait, **keywords)
    return asyncio.create_task(job), lines


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def test_each_rank_is_told_its_place():
    exits, lines = await run(
        """
        names = "AIOCOMM_LOCAL_RANK", "AIOCOMM_WORLD_SIZE", "AIOCOMM_ADDRESS", "EXTRA"
        print(rank, *(os.environ[name] for name in names), repr(sys.stdin.read()))
        """,
        3,
        env={"EXTRA": "more"},
    )
    assert sorted(lines) == [
        (rank, "stdout", f"{rank} {rank} 3 {ADDRESS} more ''".encode()) for rank in range(3)
    ]
    assert [(ended.rank, ended.returncode) for ended in exits] == [(0, 0), (1, 0), (2, 0)]
    assert first_failure(exits) is None


async def test_each_rank_can_have_its_own_command():
    lines = []
    await run_job(lambda rank: ["echo", f"I am {rank}"], 2, ADDRESS, on_line=lines.append)
    assert sorted(line.data for line in lines) == [b"I am 0", b"I am 1"]


async def test_ranks_inherit_the_descriptors_asked_for(tmp_path):
    with open(tmp_path / "result", "wb") as file:
        await run(f"os.write({file.fileno()}, b'42')", pass_fds=lambda rank: [file.fileno()])
    assert (tmp_path / "result").read_bytes() == b"42"


async def test_lines_arrive_whole_in_order_and_on_their_stream():
    _, lines = await run(
        r"""
        for i in range(500):
            for piece in (b"%d" % rank, b" \xff ", b"%d\n" % i):
                os.write(1, piece)
        os.write(2, b"\nno newline")
        """,
        2,
    )
    for rank in range(2):
        out = [line.data for line in lines if line[:2] == (rank, "stdout")]
        assert out == [b"%d \xff %d" % (rank, i) for i in range(500)]
        assert [line.data for line in lines if line[:2] == (rank, "stderr")] == [b"", b"no newline"]


async def test_a_long_line_is_whole_and_an_endless_one_is_broken_up():
    _, lines = await run(f"print('a' * {LONGEST_LINE}); print('b' * {2 * LONGEST_LINE})")
    assert lines[0].data == b"a" * LONGEST_LINE
    assert len(lines) > 2
    assert sum(len(line.data) for line in lines[1:]) == 2 * LONGEST_LINE


async def test_a_slow_callback_loses_no_output():
    lines = []

    async def slowly(line):
        if not lines:
            await asyncio.sleep(1)  # longer than the launcher lingers for a rank that has exited
        lines.append(int(line.data))

    await run_job(python("for i in range(5000): print(i)"), 1, ADDRESS, on_line=slowly)
    assert lines == list(range(5000))


async def test_one_failure_ends_the_job():
    exits, _ = await run("1 / 0 if rank == 1 else time.sleep(600)", 3)
    assert [ended.stopped for ended in exits] == [True, False, True]
    assert first_failure(exits) is exits[1]
    assert exits[1].stderr_tail[-1] == "ZeroDivisionError: division by zero"


async def test_keep_going_lets_the_others_finish():
    exits, lines = await run(
        """
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1.5)  # longer than a failure is left to settle
        print("finished")
        """,
        2,
        keep_going=True,
    )
    assert lines == [(1, "stdout", b"finished")]
    assert [ended.shell_status for ended in exits] == [137, 0]
    assert str(first_failure(exits)) == "rank 0 was killed by SIGKILL"


@pytest.mark.parametrize(
    ("last_words", "culprit"), [("ValueError", 1), ("aiocomm.errors.PeerFailedError: rank 0", 0)]
)
async def test_the_first_to_fail_is_blamed_unless_it_only_lost_a_peer(last_words, culprit):
    exits, _ = await run(
        f"""
        if rank == 1:
            sys.exit({last_words!r})
        time.sleep(1.5)
        sys.exit(3)
        """,
        2,
        keep_going=True,
    )
    assert first_failure(exits).rank == culprit


async def test_cancelling_kills_ranks_that_ignore_signals():
    job, lines = start(STUBBORN, 2)
    pids = [int((await lines.get()).data) for _ in range(2)]
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


async def test_cancelling_again_and_again_leaves_no_rank():
    job, lines = start(STUBBORN, 1)
    pid = int((await lines.get()).data)
    while job.cancel():
        await asyncio.sleep(0)
    assert not Path(f"/proc/{pid}").exists()


async def test_stop_passes_its_signal_on_and_keeps_the_last_words():
    stop = asyncio.get_running_loop().create_future()
    job, lines = start(
        """
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit("saved"))
        print("ready")
        while True:
            time.sleep(0.01)
        """,
        1,
        stop=stop,
    )
    await lines.get()
    stop.set_result(signal.SIGUSR1)
    (ended,) = await job
    assert (ended.stopped, ended.failed, ended.stderr_tail) == (True, False, ("saved",))


async def test_an_error_in_the_callback_ends_the_job():
    def refuse(line):
        raise LookupError(int(line.data))

    with pytest.raises(LookupError) as caught:
        await run_job(python(STUBBORN), 1, ADDRESS, on_line=refuse)
    assert not is_running(caught.value.args[0])


async def test_a_ranks_children_end_with_the_job():
    _, lines = await run("print(subprocess.Popen(['sleep', '600']).pid)")
    async with asyncio.timeout(30):
        while is_running(int(lines[0].data)):
            await asyncio.sleep(0.01)


async def test_a_daemon_that_holds_the_pipes_does_not_hang_the_job():
    _, lines = await run(
        "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid, end='')"
    )
    os.kill(int(lines[0].data), signal.SIGKILL)


async def test_a_missing_program_is_a_failure_that_says_so(tmp_path):
    (ended,) = await run_job([str(tmp_path / "absent")], 1, ADDRESS, on_line=lambda line: None)
    assert ended.returncode == 127
    assert "absent: No such file" in ended.stderr_tail[-1]


@pytest.mark.parametrize(("command", "world_size"), [(["true"], 0), ([], 1), ("true", 1)])
async def test_bad_arguments_are_refused(command, world_size):
    with pytest.raises(ConfigError):
        await run_job(command, world_size, ADDRESS, on_line=print)


async def test_a_job_leaves_no_task_thread_or_descriptor():
    def held():
        return asyncio.all_tasks(), threading.enumerate(), os.listdir("/proc/self/fd")

    before = held()
    await run("sys.exit(rank)", 2)
    assert held() == before
