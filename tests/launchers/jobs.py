"""Running a launcher on a `Machine`, and checking what its ranks report."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RANK = Path(__file__).with_name("rank.py")


class Job:
    def __init__(self, process, output):
        self._process, self._output = process, output

    def finish(self):
        """Its exit status and output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(100)
        self._output.seek(0)
        return self._process.returncode, self._output.read()

    def output(self):
        status, output = self.finish()
        assert status == 0, output
        return output


@contextlib.contextmanager
def launched(machine, *command, **variables):
    """Nothing that the command starts outlives the block."""
    # Killing the first process of a PID namespace ends the rest, in whatever session they are.
    contained = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    environment = {"PATH": os.environ["PATH"], "HOME": machine.home, "TMPDIR": machine.home}
    environment |= {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, **variables}
    with (
        tempfile.TemporaryFile("a+") as output,
        subprocess.Popen(
            [*machine.prefix, *contained, *map(str, command)],
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            yield Job(process, output)
        finally:
            process.kill()


def check_reports(output, machines):
    """`machines` names each rank's. Gives the reports of `rank.py`, by rank."""
    lines = [line.partition("report: ")[2] for line in output.splitlines()]
    reports = sorted(map(json.loads, filter(None, lines)), key=lambda report: report["rank"])
    assert [report["machine"] for report in reports] == machines, output
    for rank, report in enumerate(reports):
        assert report["rank"] == rank
        assert report["local_rank"] == machines[:rank].count(machines[rank])
        assert report["sums"] == [sum(range(len(machines)))] * 2
        transports = ["shm" if machine == machines[rank] else "tcp" for machine in machines]
        transports[rank] = "self"
        assert report["transports"] == transports, output
        assert report["tokens"] == reports[0]["tokens"] and all(report["tokens"])
    return reports
