"""`make bench-long_link`: collectives between two hosts that are a 20 ms round trip apart."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import long_link_rank
from core import BUILD
from delay_line import Host, UnavailableError, delayed_hosts

from aiocomm.bench import report

ROUND_TRIP_SECONDS = 0.02
RANKS_PER_HOST = (1, 2, 4, 6)
_PATIENCE_SECONDS = 300
_HEADING = """\
         round trips for 8 B       MiB/s for 64 MiB
ranks   allreduce    alltoall        send   allreduce   allreduce / send"""


def run_ranks(hosts: Sequence[Host], per_host: int, batches: int) -> dict[str, float]:
    """Return the seconds that each kind of work took."""
    size, address = per_host * len(hosts), f"{hosts[0].address}:7000"
    env = {**os.environ, "AIOCOMM_TOKEN": secrets.token_hex(16), "OPENBLAS_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            arguments = map(str, (rank, size, batches, address))
            command = hosts[rank // per_host].command(
                sys.executable, long_link_rank.__file__, *arguments
            )
            process = stack.enter_context(
                subprocess.Popen(command, env=env, stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            ranks.append(process)
        output, *_ = [process.communicate(timeout=_PATIENCE_SECONDS)[0] for process in ranks]
        if any(process.returncode for process in ranks):
            raise click.ClickException(f"the job of {size} ranks failed")
    return dict(json.loads(output))


def table_line(ranks: int, seconds: dict[str, float]) -> str:
    trips = [seconds[name] / ROUND_TRIP_SECONDS for name in ("small_allreduce", "small_alltoall")]
    mebibytes = long_link_rank.LARGE_BYTES / (1 << 20)
    send, allreduce = (mebibytes / seconds[name] for name in ("large_send", "large_allreduce"))
    figures = f"{trips[0]:12.2f}{trips[1]:12.2f}{send:12.0f}{allreduce:12.0f}"
    return f"{ranks:5}{figures}{allreduce / send:19.2f}"


@click.command()
@click.argument("counts", nargs=-1, type=click.IntRange(1), metavar="[K]...")
@click.option("--quick", is_flag=True, help="One batch, not three: rough figures.")
@click.option("--save", type=Path, default=BUILD / "long_link.json", help="Where the JSON goes.")
def long_link(counts: tuple[int, ...], quick: bool, save: Path) -> None:
    """Measure with K ranks on each of the two hosts, which are network namespaces."""
    records = []
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(delayed_hosts(ROUND_TRIP_SECONDS))
        except UnavailableError as error:
            print(f"Skipped, as this needs to make network namespaces and TUN devices: {error}")
            return
        print(_HEADING)
        for per_host in counts or RANKS_PER_HOST:
            ranks, seconds = per_host * len(hosts), run_ranks(hosts, per_host, 1 if quick else 3)
            print(table_line(ranks, seconds), flush=True)
            records.append({"ranks": ranks, "seconds": seconds})
    report.save({"conditions": {"round_trip_seconds": ROUND_TRIP_SECONDS}, "rows": records}, save)


if __name__ == "__main__":
    long_link()
