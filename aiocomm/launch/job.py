"""Starting a job's ranks, watching them, and making sure that none outlives the job."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiocomm.config import REPLACEMENT_VARIABLE, TRACE_VARIABLE
from aiocomm.errors import ConfigError
from aiocomm.launch.exits import RankExit
from aiocomm.launch.output import LineCallback, LineReader
from aiocomm.launch.process import RankProcess
from aiocomm.launch.trace_log import TraceLog

# The first rank to exit may only have lost another, which has yet to print its traceback.
_SETTLE_SECONDS = 0.5
KILL_AFTER_SECONDS = 1.0
# A rank's own children, such as `tee`, get this long to write their last lines.
_LINGER_SECONDS = 0.2

_Replace = Callable[[int], Awaitable[bool]]


async def run_job(
    command: Sequence[str] | Callable[[int], Sequence[str]],
    world_size: int,
    address: str,
    *,
    on_line: LineCallback,
    env: Mapping[str, str] | None = None,
    keep_going: bool | Callable[[int], bool] = False,
    pass_fds: Callable[[int], Sequence[int]] = lambda rank: (),
    stop: asyncio.Future[int] | None = None,
    replaces: Callable[[RankExit], bool] | None = None,
    traces: Sequence[TraceLog] = (),
) -> list[RankExit]:
    """Run `command`, or `command(rank)`, as every rank, and return their exits by rank.

    Ranks inherit this process's environment plus `env`, and the descriptors `pass_fds(rank)`.
    `on_line` gets each line of output. It must not block; if it returns an awaitable, that pipe
    waits for it. The first failure ends the job, unless `keep_going`, or `keep_going(rank)`, is
    true. Giving `stop` a signal number as its result ends the job with that signal.

    `replaces` is told of each exit while the job goes on. If it returns true, a new process takes
    that rank's place, and its exit is returned instead. `traces` has a log for each rank, or none.

    Cancelling this, or an exception in `on_line`, sends the ranks SIGTERM. However the job is
    ended, SIGKILL follows a second later, and no rank outlives this call.
    """
    if world_size < 1:
        raise ConfigError(f"A job needs at least 1 rank, not {world_size}.")
    commands = [command(rank) if callable(command) else command for rank in range(world_size)]
    if any(isinstance(words, str) or not words for words in commands):
        raise ConfigError("A command is a list of the program and its arguments.")
    if stop is None:
        stop = asyncio.get_running_loop().create_future()
    tolerates = keep_going if callable(keep_going) else lambda rank: keep_going

    ranks: list[RankProcess] = []
    with ThreadPoolExecutor(world_size, "aiocomm-launch") as waiters:

        def start(rank: int, marks: Mapping[str, str]) -> RankProcess:
            environment = _environment(rank, world_size, address, {**(env or {}), **marks})
            passed = list(pass_fds(rank))
            if traces:
                environment[TRACE_VARIABLE] = traces[rank].variable
                passed.append(traces[rank].descriptor)
            return RankProcess(rank, commands[rank], environment, passed, on_line, waiters)

        async def replace(rank: int) -> bool:
            old = ranks[rank]
            if traces:
                traces[rank].note_exit(old.ended_at or time.monotonic())
            if old.returncode.result():
                await _read_last_lines([old])  # They may say why it failed.
            if stop.done() or replaces is None or not replaces(old.result()):
                return False
            ranks[rank] = start(rank, {REPLACEMENT_VARIABLE: "1"})
            old.close()
            return True

        try:
            for rank in range(world_size):
                ranks.append(start(rank, {}))
            await _supervise(ranks, tolerates, stop, replace if replaces else None)
            return [process.result() for process in ranks]
        finally:
            _signal_all(ranks, signal.SIGKILL)
            for process in ranks:
                process.close()
            for trace, process in zip(traces, ranks, strict=False):
                trace.note_exit(process.ended_at or time.monotonic())
            await asyncio.gather(*(r.task for r in _readers(ranks)), return_exceptions=True)


def _environment(
    rank: int, world_size: int, address: str, extra: Mapping[str, str]
) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name != REPLACEMENT_VARIABLE},
        "PYTHONUNBUFFERED": "1",
        **extra,
        "AIOCOMM_RANK": str(rank),
        "AIOCOMM_LOCAL_RANK": str(rank),
        "AIOCOMM_WORLD_SIZE": str(world_size),
        "AIOCOMM_ADDRESS": address,
    }


async def _supervise(
    ranks: list[RankProcess],
    tolerates: Callable[[int], bool],
    stop: asyncio.Future[int],
    replace: _Replace | None,
) -> None:
    try:
        await _watch(ranks, tolerates, stop, replace)
        await _end(ranks, stop.result() if stop.done() else signal.SIGTERM)
        await _read_last_lines(ranks)
    except (Exception, asyncio.CancelledError):
        await _end(ranks, signal.SIGTERM)
        _finish_reading(ranks)
        await asyncio.wait([reader.task for reader in _readers(ranks)], timeout=_LINGER_SECONDS)
        raise


async def _read_last_lines(ranks: list[RankProcess]) -> None:
    reading = [reader.task for reader in _readers(ranks)]
    await asyncio.wait(reading, timeout=_LINGER_SECONDS)
    _finish_reading(ranks)
    await asyncio.gather(*reading)


async def _watch(
    ranks: list[RankProcess],
    tolerates: Callable[[int], bool],
    stop: asyncio.Future[int],
    replace: _Replace | None,
) -> None:
    """Return when every rank has exited, or when the rest should be made to."""
    running = {process.returncode: rank for rank, process in enumerate(ranks)}
    watched: set[asyncio.Future[Any]] = {stop, *running, *(r.task for r in _readers(ranks))}
    while running and not stop.done():
        done, watched = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        for future in done:
            future.result()  # This raises whatever on_line raised.
        exited = {running.pop(code): code.result() for code in done if code in running}
        for rank in list(exited):
            if replace is not None and await replace(rank):
                del exited[rank]
                running[ranks[rank].returncode] = rank
                watched |= {ranks[rank].returncode, *(r.task for r in _readers([ranks[rank]]))}
        if running and any(code and not tolerates(rank) for rank, code in exited.items()):
            await asyncio.wait(running, timeout=_SETTLE_SECONDS)
            return


async def _end(ranks: list[RankProcess], signum: int) -> None:
    exits = [process.returncode for process in ranks]
    if all(code.done() for code in exits):
        return
    _signal_all(ranks, signum)
    _, still_running = await asyncio.wait(exits, timeout=KILL_AFTER_SECONDS)
    if still_running:
        _signal_all(ranks, signal.SIGKILL)
        await asyncio.wait(still_running)


def _signal_all(ranks: list[RankProcess], signum: int) -> None:
    # Mark all first, so that a rank which dies of losing a signalled peer is not blamed.
    for process in ranks:
        process.mark_stopped()
    for process in ranks:
        process.send_signal(signum)


def _readers(ranks: list[RankProcess]) -> list[LineReader]:
    return [reader for process in ranks for reader in (process.stdout, process.stderr)]


def _finish_reading(ranks: list[RankProcess]) -> None:
    _signal_all(ranks, signal.SIGKILL)
    for reader in _readers(ranks):
        reader.finish()
