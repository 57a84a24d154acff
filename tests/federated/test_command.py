import asyncio
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import aiocomm
from aiocomm.cli import main
from aiocomm.federated import FederatedCommunicator
from tests.federated.helpers import ROOT, federation, python


def test_the_server_logs_each_round_and_stops_cleanly(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    flags = ["--world-size=2", "--quorum=1", "--round-timeout=50ms", "--xgboost-port=0"]
    flags += ["--token-file", tmp_path / "token"]

    async def scenario(server):
        address = (await server.line()).removeprefix("listening on ")
        async with FederatedCommunicator(0, 2, address, token="secret") as comm:
            await comm.average(1.0)
            with pytest.raises(TimeoutError):
                await comm.barrier()
            server.kill(signal.SIGTERM)
            assert await server.wait() == 0
            with pytest.raises(aiocomm.EndpointClosedError):
                await comm.barrier()

    with (
        open(tmp_path / "log", "wb") as log,
        python("-m", "aiocomm", "federated", *flags, stderr=log) as server,
    ):
        asyncio.run(scenario(server))
    text = (tmp_path / "log").read_text()
    assert re.search(r"job 1, round 1: average .* without rank 1", text)
    assert "round 2 (barrier) reached its deadline without rank 1" in text
    assert "secret" not in text
    assert "Traceback" not in text


async def test_rounds_in_quick_succession_are_all_logged_in_order(caplog):
    with caplog.at_level("INFO", "aiocomm.federated"):
        async with federation(1) as (_, [comm]):
            for _ in range(50):
                await comm.barrier()
    assert re.findall(r"round (\d+): barrier", caplog.text) == [str(n) for n in range(1, 51)]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--quorum=3", "from 1 to 2"),
        ("--names=a,b", "need tls"),
        ("--secure-aggregation", "at least 3"),
        ("--checkpoint-dir=", "empty name"),
    ],
)
def test_a_bad_setting_is_one_line(flag, words):
    done = CliRunner().invoke(main, ["federated", "--world-size=2", flag])
    [line] = done.output.splitlines()
    assert (done.exit_code, words in line) == (1, True)


@pytest.mark.exhaustive
def test_the_hospitals_outlive_their_server_and_do_better_together():
    command = [sys.executable, ROOT / "examples/federated_averaging.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    scores = re.findall(r"([\d.]+)% right alone, ([\d.]+)% together", done.stdout)
    [together] = {float(score) for _, score in scores}
    assert len(scores) == 3
    assert done.stdout.count("reconnecting") >= 3
    assert together > max(95, sum(float(alone) for alone, _ in scores) / 3)
