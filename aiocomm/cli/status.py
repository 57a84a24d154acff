"""`aiocomm status`: who waits for whom in a running job."""

from __future__ import annotations

import asyncio

import click

from aiocomm.errors import AiocommError
from aiocomm.status import rendering
from aiocomm.status.asking import ask_around


@click.command()
@click.argument("pid", type=click.IntRange(min=1))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(pid: int, as_json: bool) -> None:
    """Show what the process PID and its job are waiting for.

    PID may be a launcher, a rank, or any other process of yours that has a worker.
    """
    try:
        answers = asyncio.run(ask_around(pid))
    except (AiocommError, OSError) as error:
        raise click.ClickException(str(error)) from error
    in_jobs = {
        peer
        for answer in answers
        for worker in answer.workers
        for communicator in worker["communicators"]
        for peer in communicator["pids"]
    }
    answers = [
        answer
        for answer in answers
        if answer.state not in ("no worker", "ended")
        or answer.launched_as is not None
        or answer.pid in in_jobs
    ]
    if not answers:
        raise click.ClickException(
            f"neither process {pid} nor any that it started has an open worker in this network "
            "namespace"
        )
    click.echo(rendering.as_json(answers) if as_json else rendering.as_text(answers))
