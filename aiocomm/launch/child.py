"""A rank that `spawn` started: it reads its call from one file, and reports into another."""

from __future__ import annotations

import inspect
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

import uvloop

from aiocomm._system.linux import descriptors
from aiocomm.collectives.startup import init
from aiocomm.datatypes.registration import MADE_BY_SCRIPT, register_as_script_did
from aiocomm.keywords import WorkerOptions
from aiocomm.launch.failures import Raised

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from aiocomm.launch.child import main; "
    "sys.exit(main(*map(int, sys.argv[1:3])))"
)
# A report is these two flags, then a pickle. The second is set once the pickle is whole.
_CONNECTED, _WRITTEN, _PICKLE = range(3)

is_loading = False
"""True while this process imports what its call refers to."""


class Report:
    """One rank's outcome. The file is in memory and has no name, so a kill leaves nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    @property
    def has_connected(self) -> bool:
        return os.pread(self.file.fileno(), 1, _CONNECTED) == b"\1"

    @property
    def is_written(self) -> bool:
        return os.pread(self.file.fileno(), 1, _WRITTEN) == b"\1"

    def mark_connected(self) -> None:
        os.pwrite(self.file.fileno(), b"\1", _CONNECTED)

    def write(self, outcome: object) -> None:
        self.file.seek(_PICKLE)
        _dump(outcome, self.file)
        os.pwrite(self.file.fileno(), b"\1", _WRITTEN)

    def write_error(self, error: BaseException) -> None:
        if not self.is_written:
            self.write(Raised.describe(error))

    def read(self) -> Any:
        """Return the function's result, or a `Raised`. This frees the file, which may be large."""
        with self.file:
            self.file.seek(_PICKLE)
            return pickle.load(self.file)


def command(call: IO[bytes], report: Report) -> list[str]:
    """Return the command line of a rank, which must inherit both files' descriptors."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    return [sys.executable, "-c", _BOOTSTRAP, str(call.fileno()), str(report.file.fileno()), *path]


def write_call(
    call: IO[bytes], fn: Callable[..., Any], args: Sequence[Any], options: WorkerOptions
) -> None:
    # A notebook keeps its cells' text here, with no file time, and tracebacks need it.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    _dump((sys.argv, cells, MADE_BY_SCRIPT, fn, args, options), call)


def main(call_descriptor: int, report_descriptor: int) -> int:
    global is_loading
    os.set_inheritable(report_descriptor, False)
    with open(report_descriptor, "r+b") as file:
        report = Report(file)
        try:
            is_loading = True
            # Open it anew, because the ranks share the position of the inherited descriptor.
            with open(descriptors.path_of(call_descriptor), "rb") as call:
                sys.argv[:], cells, registered, fn, args, options = pickle.load(call)
            register_as_script_did(registered)
            is_loading = False
            os.close(call_descriptor)
            linecache.cache.update(cells)
            report.write(uvloop.run(_run(fn, args, options, report)))
        except BaseException as error:
            report.write_error(error)
            return 1
    return 0


async def _run(
    fn: Callable[..., Any], args: Sequence[Any], options: WorkerOptions, report: Report
) -> Any:
    async with init(**options) as comm:
        report.mark_connected()
        try:
            result = fn(comm, *args)
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            # Report before the communicator closes, which will make the other ranks fail too.
            report.write_error(error)
            raise


def _dump(value: object, file: IO[bytes]) -> None:
    # This is imported late, so that `import aiocomm` does not load cloudpickle.
    from aiocomm.launch.pickling import dump

    dump(value, file)
