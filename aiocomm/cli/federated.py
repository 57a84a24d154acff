"""`aiocomm federated`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import click

from aiocomm.cli.serving import run_server, server_options
from aiocomm.federated import FederatedServer


@click.command()
@click.option("--world-size", type=int, required=True, metavar="N", help="The number of parties.")
@click.option(
    "--round-timeout",
    default="300s",
    show_default=True,
    metavar="S",
    help="How long a round waits after its first party has come, like 90, 5min or never.",
)
@click.option(
    "--quorum", type=int, metavar="K", help="At the deadline, average if K parties have come."
)
@click.option("--names", metavar="A,B,...", help="Each rank's certificate name, in rank order.")
@click.option(
    "--xgboost-port",
    type=click.IntRange(0, 65535),
    metavar="P",
    help="Also serve stock XGBoost workers here. 0 picks a free port.",
)
@click.option(
    "--checkpoint-dir", metavar="DIR", help="Save the job here, and resume it after a restart."
)
@click.option(
    "--secure-aggregation", is_flag=True, help="Learn only sums and averages, and no party's input."
)
@server_options
def federated(names: str | None, options: dict[str, Any], **settings: Any) -> None:
    """Run a federated server, job after job.

    Each round is logged to stderr.
    """
    listed = None if names is None else names.split(",")
    run_server(_announcing(FederatedServer(names=listed, **settings, **options)))


@contextlib.asynccontextmanager
async def _announcing(server: FederatedServer) -> AsyncIterator[FederatedServer]:
    async with server:
        if server.xgboost_address is not None:
            # Defer it, so that "listening on" is the first line, as it is for every server.
            line = f"listening for XGBoost on {server.xgboost_address}"
            asyncio.get_running_loop().call_soon(click.echo, line)
        yield server
