"""`aiocomm reshard`: moves a parameter server job to another number of servers."""

from __future__ import annotations

from pathlib import Path

import click


def _folders(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> list[Path]:
    if "" in names:
        raise click.BadParameter("a folder's name is empty")
    return list(map(Path, names))


@click.command()
@click.option(
    "--from",
    "sources",
    metavar="DIRECTORY",
    multiple=True,
    required=True,
    callback=_folders,
    help="The checkpoint directory of a stopped server. Name them all, in any order.",
)
@click.option(
    "--to",
    "targets",
    metavar="DIRECTORY",
    multiple=True,
    required=True,
    callback=_folders,
    help="A new directory for each server to come, in the order in which clients will list them.",
)
def reshard(sources: list[Path], targets: list[Path]) -> None:
    """Copy a job's checkpoints for another number of parameter servers."""
    # The other commands do not need these.
    from aiocomm.paramserver import CheckpointError, resharding

    try:
        resharding.reshard(sources, targets)
    except CheckpointError as error:
        raise click.ClickException(str(error)) from None
    for number, target in enumerate(targets, 1):
        click.echo(f"server {number} of {len(targets)}: {click.format_filename(target)}")
