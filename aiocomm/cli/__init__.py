"""The `aiocomm` command."""

import click

from aiocomm.cli.run import run


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aiocomm", message="aiocomm %(version)s")
def main() -> None:
    """Awaitable messages and collectives for asyncio."""


main.add_command(run)
