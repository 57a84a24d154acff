"""The `aiocomm` command."""

import click

import aiocomm
from aiocomm.cli.arguments import CleaningGroup
from aiocomm.cli.bench import bench_command
from aiocomm.cli.fabric import fabric
from aiocomm.cli.federated import federated
from aiocomm.cli.info import info
from aiocomm.cli.paramserver import paramserver
from aiocomm.cli.reshard import reshard
from aiocomm.cli.run import run
from aiocomm.cli.status import status


@click.group(cls=CleaningGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(aiocomm.__version__, message="aiocomm %(version)s")
def main() -> None:
    """Awaitable messages and collectives for asyncio."""


main.add_command(run)
main.add_command(status)
main.add_command(bench_command())
main.add_command(fabric)
main.add_command(federated)
main.add_command(info)
main.add_command(paramserver)
main.add_command(reshard)
