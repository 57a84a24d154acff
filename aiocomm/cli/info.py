"""`aiocomm info`: what a worker on this machine would use."""

from __future__ import annotations

import platform
import warnings

import click

import aiocomm
from aiocomm._kernels.reduce import supported_vector_instructions, vector_instructions
from aiocomm.errors import AiocommError
from aiocomm.transports import UnavailableError
from aiocomm.transports.fabric import library, providers


@click.command()
def info() -> None:
    """Show the version, transports, fabrics and options in effect."""
    # rich is imported late because it is slow to load, and `aiocomm run` does not need it.
    from rich.console import Console
    from rich.table import Column, Table

    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            worker = aiocomm.Worker()
        transports = list(worker.statistics().transports)
    except AiocommError as error:
        raise click.ClickException(str(error)) from error
    for warning in caught or ():
        click.echo(f"Warning: {warning.message}", err=True)

    try:
        libfabric, verdicts = library.version(), providers.explain(worker._options)
    except UnavailableError as error:
        libfabric, verdicts = str(error), {}
    if providers.USED in verdicts.values():
        transports.insert(-1, "ofi")

    supported = ", ".join(supported_vector_instructions())
    facts = {
        "version": aiocomm.__version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "transports": ", ".join(transports),
        "libfabric": libfabric,
        "vector instructions": f"{vector_instructions()} (this CPU runs {supported})",
        "host id": f"{worker.host_id:#018x}" if worker.host_id else "0 (none in host_id_file)",
    }
    summary = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for fact in facts.items():
        summary.add_row(*fact)
    options = Table("option", Column("value", overflow="fold"), "source", box=None, pad_edge=False)
    for option in worker._options.describe():
        options.add_row(*option, style=None if option.source == "default" else "bold cyan")
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(summary)
    if verdicts:
        fabrics = Table("provider", "status", box=None, pad_edge=False)
        for verdict in verdicts.items():
            fabrics.add_row(*verdict)
        console.print()
        console.print(fabrics)
    console.print()
    console.print(options)
