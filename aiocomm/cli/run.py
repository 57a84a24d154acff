"""`aiocomm run`: a script as several ranks on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import click
import uvloop

from aiocomm.cli.arguments import as_given
from aiocomm.collectives.rendezvous.hosting import start_server
from aiocomm.collectives.rendezvous.vacancies import Vacancies
from aiocomm.errors import AiocommError
from aiocomm.launch import RankExit, first_failure, run_job
from aiocomm.launch.job import KILL_AFTER_SECONDS
from aiocomm.launch.printer import Printer
from aiocomm.launch.trace_file import write_timeline
from aiocomm.launch.trace_log import TraceLog

# After a signal, the launcher waits this long for its output to be read, and then exits anyway.
_GIVE_UP_SECONDS = KILL_AFTER_SECONDS + 0.3


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "--world-size", type=click.IntRange(min=1), required=True, metavar="N", help="Ranks."
)
@click.option("--keep-going", is_flag=True, help="Let the other ranks go on when one fails.")
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    metavar="N",
    help="Replace up to N failed ranks. It implies --keep-going.",
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Write a timeline of all ranks, for Perfetto.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    world_size: int,
    keep_going: bool,
    max_restarts: int | None,
    trace: str | None,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as N ranks on this machine.

    Everything after SCRIPT is passed to it. Each line of output is marked with its rank.
    """
    if not is_module and not os.path.exists(script):
        raise click.UsageError(f"There is no file {script!r}. To run a module, put -m before it.")
    command = [sys.executable, "-m" if is_module else "--", script, *as_given(args)]
    try:
        _fill_closed_streams()
        launch = _Launch(world_size, keep_going or max_restarts is not None, max_restarts or 0)
        with _tracing(trace, world_size, script) as traces:
            address = start_server(vacancies=launch.vacancies)
            status = uvloop.run(launch.run(command, address, traces))
    except (AiocommError, OSError) as error:
        raise click.ClickException(f"Cannot run {world_size} ranks: {error}") from error
    sys.exit(status)


@contextlib.contextmanager
def _tracing(path: str | None, world_size: int, script: str) -> Iterator[list[TraceLog]]:
    if path is None:
        yield []
        return
    if path.endswith(".py") or os.path.abspath(path) == os.path.abspath(script):
        raise click.UsageError(f"--trace would overwrite {path!r}. Name a file such as trace.json.")
    # It is opened first, so that a bad path does not cost a whole run.
    with open(path, "w", encoding="ascii") as file:
        traces = [TraceLog() for _ in range(world_size)]
        yield traces
        write_timeline(traces, file)


def _fill_closed_streams() -> None:
    """Open any closed standard stream. libuv aborts if a descriptor of its own is 0, 1 or 2."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _with_cause(ended: RankExit) -> str:
    said = [line for line in ended.stderr_tail if any(map(str.isalnum, line))]
    return f"{ended}: {said[-1].strip()}" if said and ended.returncode > 0 else str(ended)


class _Launch:
    """Runs a job from a terminal. It forwards signals, prints output and picks the exit status."""

    def __init__(self, world_size: int, keep_going: bool, restarts: int) -> None:
        self.vacancies = Vacancies() if restarts else None
        self._restarts_left = restarts
        self._world_size = world_size
        self._keep_going = keep_going
        self._status = 0

    async def run(self, command: Sequence[str], address: str, traces: list[TraceLog]) -> int:
        loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[int] = loop.create_future()
        self._printer = Printer(self._world_size, self._on_write_error)
        self._job = asyncio.create_task(self._run_and_report(command, address, traces))
        signums = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            signums.append(signal.SIGHUP)
        for signum in signums:
            loop.add_signal_handler(signum, self._on_signal, signum)
        with contextlib.closing(self._printer), contextlib.suppress(asyncio.CancelledError):
            await self._job
        return self._status

    async def _run_and_report(
        self, command: Sequence[str], address: str, traces: list[TraceLog]
    ) -> None:
        exits = await run_job(
            command,
            self._world_size,
            address,
            on_line=self._printer.line,
            keep_going=self._keep_going,
            stop=self._stop,
            traces=traces,
            replaces=self._replaces if self.vacancies else None,
        )
        if culprit := first_failure(exits):
            self._status = self._status or culprit.shell_status
            self._report(culprit, exits)
        await self._printer.flush()

    def _replaces(self, ended: RankExit) -> bool:
        assert self.vacancies is not None
        if not (ended.failed and self._restarts_left) or ended.rank in self.vacancies.turned_away:
            self.vacancies.ended.add(ended.rank)
            return False
        self._restarts_left -= 1
        self._printer.note(
            f"{_with_cause(ended)}; replacing it ({self._restarts_left} more may be)"
        )
        return True

    def _report(self, culprit: RankExit, exits: list[RankExit]) -> None:
        if others := [str(ended) for ended in exits if ended.failed and ended is not culprit]:
            self._printer.note(f"after the first failure, {'; '.join(others)}")
        if stopped := [str(ended.rank) for ended in exits if ended.stopped]:
            self._printer.note(f"stopped rank{'s' * (len(stopped) > 1)} {', '.join(stopped)}")
        # The culprit comes last and its error is repeated, as other output may have buried it.
        self._printer.note(_with_cause(culprit))

    def _on_signal(self, signum: signal.Signals) -> None:
        if not self._stop.done():
            self._printer.note(f"got {signum.name}, ending the job")
        self._end(signum, status=128 + signum)
        asyncio.get_running_loop().call_later(_GIVE_UP_SECONDS, self._job.cancel)

    def _on_write_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._end(signal.SIGTERM, status=128 + signal.SIGPIPE)
        else:
            self._printer.note(f"cannot write the job's output: {error.strerror}")
            self._end(signal.SIGTERM, status=1)

    def _end(self, signum: int, status: int) -> None:
        if not self._stop.done():
            self._status = self._status or status
            self._stop.set_result(signum)
