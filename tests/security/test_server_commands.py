import signal
import socket
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from aiocomm.cli.serving import server_options

PROGRAM = """
import asyncio, contextlib, logging, sys, types, aiocomm, click
from aiocomm.cli.serving import run_server, server_options

@contextlib.asynccontextmanager
async def server(host, port, hangs):
    async with aiocomm.Worker() as worker:
        address = await worker.listen(host, port)
        yield types.SimpleNamespace(address=address, serve_forever=asyncio.Event().wait)
        logging.getLogger("aiocomm").info("closing in order")
        if hangs:
            await asyncio.Event().wait()

@click.command()
@click.option("--hangs", is_flag=True)
@server_options
def main(host, port, options, hangs):
    run_server(server(host, port, hangs))

main()
"""


def invoke(*arguments):
    given = {}
    command = click.command("serve")(server_options(lambda **values: given.update(values)))
    return CliRunner().invoke(command, [str(argument) for argument in arguments]), given


def start(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_without_flags_the_environment_decides():
    assert invoke()[1] == {"host": "127.0.0.1", "port": 0, "options": {}}


def test_flags_become_options(tls, tmp_path):
    (tmp_path / "token").write_text("sesame")
    files = ("--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca)
    options = invoke(*files, "--token-file", tmp_path / "token", "--insecure")[1]["options"]
    assert (options["tls"].key, options["token"], options["insecure"]) == (tls.key, "sesame", True)


def test_half_a_configuration_or_a_bad_file_starts_nothing(tls):
    result, given = invoke("--tls-cert", tls.cert, "--tls-key", tls.key)
    assert result.exit_code == 2 and "--tls-ca" in result.output and not given
    result, given = invoke("--tls-cert", tls.cert, "--tls-key", tls.ca, "--tls-ca", tls.ca)
    assert result.output == f"Error: the TLS key {tls.ca} holds no private key in PEM format\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_in_order(number):
    with start() as process:
        announcement = process.stdout.readline()
        process.send_signal(number)
        assert announcement.startswith("listening on ")
        assert process.stderr.read().endswith("INFO closing in order\n")
    assert process.returncode == 0


def test_a_second_signal_ends_a_close_that_hangs():
    with start("--hangs") as process:
        for stream in (process.stdout, process.stderr):
            stream.readline()
            process.terminate()
        assert process.stderr.read().strip() == "Aborted!"


def test_a_port_in_use_is_an_error_of_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output, errors = start("--port", str(taken.getsockname()[1])).communicate()
    assert not output and errors.count("\n") == 1 and "already in use" in errors
