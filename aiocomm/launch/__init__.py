"""Start a job's ranks as local processes and see them to their end."""

from aiocomm.launch.exits import RankExit, first_failure
from aiocomm.launch.job import run_job
from aiocomm.launch.output import OutputLine

__all__ = ["OutputLine", "RankExit", "first_failure", "run_job"]
