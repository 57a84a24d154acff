"""Abuse real processes for a while: `python -m tests.abuse.soak --help`."""

import collections
import itertools
import os
import secrets
import time

import click

from tests.abuse.soak import healing, hosts, job, mesh
from tests.abuse.soak.cast import Cast

EPISODES = {"mesh": mesh.direct, "job": job.direct, "healing": healing.direct}


@click.command()
@click.option("--seconds", default=600.0, help="Start episodes for this long.")
@click.option("--episode-seconds", default=6.0, help="How long the abuse lasts in each.")
@click.option("--seed", type=int, help="Of the first episode. The next ones count up from it.")
@click.option("--only", type=click.Choice(list(EPISODES)), help="Run one kind of episode.")
@click.option("--fabric", help="Use this libfabric provider in place of TCP.")
@click.option("--namespaces", is_flag=True, help="Spread the processes over three hosts.")
def soak(seconds, episode_seconds, seed, only, fabric, namespaces):
    """Run messages and calls (mesh), collectives (job) and growing (healing) under random faults.

    A seed fixes the options, the data and the faults, but not how the processes interleave.
    """
    if fabric:
        os.environ["AIOCOMM_FABRIC"] = fabric
    if namespaces:
        click.get_current_context().with_resource(hosts.three_hosts())
    end = time.monotonic() + seconds
    totals, failures = collections.Counter(), 0
    for number in itertools.count(secrets.randbelow(10**9) if seed is None else seed):
        for kind in [only] if only else EPISODES:
            with Cast(number, episode_seconds) as cast:
                EPISODES[kind](cast)
            totals += cast.counts
            print(f"{kind} {number}: {describe(cast.counts)}", flush=True)
            if cast.faults:
                failures += 1
                print(*cast.faults, f"Again: --only {kind} --seed {number}", sep="\n", flush=True)
        if time.monotonic() > end:
            break
    print(f"in all: {describe(totals)}")
    if failures:
        raise click.ClickException(f"{failures} episodes failed")


def describe(counts):
    return ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))


if __name__ == "__main__":
    soak()
