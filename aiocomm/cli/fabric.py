"""`aiocomm fabric`: whether a fabric works, and how fast it is."""

from __future__ import annotations

import sys

import click
import uvloop

import aiocomm
from aiocomm.bench.fabric_check import Finding, check_job
from aiocomm.config import Options
from aiocomm.errors import AiocommError
from aiocomm.transports.fabric import providers
from aiocomm.units import format_size


@click.command()
@click.argument("provider", required=False)
def fabric(provider: str | None) -> None:
    """Check and measure a libfabric fabric.

    Start it on several machines with your launcher, as in `srun -N 2 aiocomm fabric`. Alone, it
    runs two ranks here. PROVIDER defaults to AIOCOMM_FABRIC, and else to auto.
    """
    try:
        options = Options.load({} if provider is None else {"fabric": provider})
        if options.fabric == "off":
            options = options.with_option("fabric", "auto")
        rank, findings = uvloop.run(_check(providers.choose(options)))
    except (AiocommError, TimeoutError) as error:
        raise click.ClickException(str(error)) from error
    if rank == 0:
        click.echo("\n\n".join(map(_describe, findings)))
    sys.exit(any(finding.faults for finding in findings))


async def _check(provider: str) -> tuple[int, list[Finding]]:
    async with aiocomm.init(fabric=provider, shared_memory=False) as comm:
        if comm.world_size > 1:
            return comm.rank, await check_job(comm)
    return 0, (await aiocomm.spawn(check_job, 2, fabric=provider, shared_memory=False))[0]


def _describe(finding: Finding) -> str:
    verdict = "; ".join(finding.faults) or "messages, puts and gets arrive intact"
    lines = [f"rank 0 and rank {finding.rank}, over {finding.route}: {verdict}"]
    for size, seconds in finding.seconds.items():
        rate = size / seconds / 1e9
        lines.append(f"{format_size(size):>9}  {seconds * 1e6:9.1f} us  {rate:6.2f} GB/s")
    if finding.detoured_packets:
        lines.append(f"{finding.detoured_packets} packets were late, and were sent again by TCP")
    return "\n".join(lines)
