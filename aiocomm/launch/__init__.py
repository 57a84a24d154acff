"""Starting a job's ranks as processes on this machine, for `aiocomm run` and `spawn`.

- `job.py` starts, watches and ends the ranks. `process.py` is one of them.
- `output.py` reads their lines, and `printer.py` writes those to the terminal.
- `exits.py` and `failures.py` decide which rank's failure is reported.
- `trace_log.py` holds the spans that a rank records, and `trace_file.py` makes a timeline of them.
- `spawning.py` is `spawn`, and `child.py` is what its ranks run.
"""

from aiocomm.launch.exits import RankExit, first_failure
from aiocomm.launch.job import run_job
from aiocomm.launch.output import OutputLine

__all__ = ["OutputLine", "RankExit", "first_failure", "run_job"]
