"""Workers from the xgboost wheel, and gRPC clients that misbehave, at `aiocomm federated`."""

import asyncio
import contextlib
import datetime
import importlib.util
import json
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest

import aiocomm
from aiocomm.federated import FederatedServer
from aiocomm.federated.xgboost_wire import SERVICE
from tests.federated.helpers import python, tls_flags
from tests.support import certificates, until

WORKER = Path(__file__).with_name("xgboost_worker.py")
NAMES = ["a.test", "b.test", "c.test"]
Status = grpc.StatusCode


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    """Replaces the leak check, as gRPC closes its sockets some time after it has stopped."""


@contextlib.contextmanager
def xgboosts_own_server():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with python("-c", f"import xgboost.federated as f; f.run_federated_server(3, {port})"):
        yield port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def xgboost_address(server):
    assert (await server.line()).startswith("listening on ")
    return (await server.line()).removeprefix("listening for XGBoost on ")


async def run_job(workers, address, identities=(None,) * 3, is_aiocomm=True):
    for worker, tls in zip(workers, identities, strict=True):
        settings = {"federated_server_address": address, "is_aiocomm": is_aiocomm}
        if tls is not None:
            settings["federated_server_cert_path"] = str(tls.ca)
            settings["federated_client_key_path"] = str(tls.key)
            settings["federated_client_cert_path"] = str(tls.cert)
        worker.tell(json.dumps(settings))
    reports = []
    for worker in workers:
        while not (line := await worker.line()).startswith("report "):
            assert line, "the worker ended"
        reports.append(json.loads(line.removeprefix("report ")))
    return reports


@pytest.mark.skipif(
    not importlib.util.find_spec("xgboost"), reason="`make test` installs the xgboost wheel"
)
@pytest.mark.exhaustive
def test_stock_workers_predict_as_they_do_against_xgboosts_own_server(tmp_path):
    issue = certificates(tmp_path)
    command = ["-m", "aiocomm", "federated", "--world-size", 3, "--xgboost-port", 0]

    async def scenario(stack):
        log = stack.enter_context(open(tmp_path / "log", "wb"))  # noqa: SIM115
        plain = stack.enter_context(python(*command, stderr=log))
        flags = [*tls_flags(issue()), "--names", ",".join(NAMES)]
        secure = stack.enter_context(python(*command, *flags, stderr=log))
        port = stack.enter_context(xgboosts_own_server())
        workers = [stack.enter_context(python(WORKER, rank)) for rank in range(3)]
        await until(lambda: is_listening(port), 90)
        expected = await run_job(workers, f"127.0.0.1:{port}", is_aiocomm=False)
        assert expected[0]["accuracy"] > 0.8
        address = await xgboost_address(plain)
        for reports in (
            await run_job(workers, address),
            await run_job(workers, address),  # the same server, job after job
            await run_job(workers, await xgboost_address(secure), [issue(n) for n in NAMES]),
        ):
            assert reports[0] == reports[1] == reports[2]
            # XGBoost's server sums in the order of arrival, so its last bits vary.
            np.testing.assert_allclose(reports[0]["predictions"], expected[0]["predictions"], 1e-5)
            assert reports[0] | {"predictions": 0} == expected[0] | {"predictions": 0}

    with contextlib.ExitStack() as stack:
        asyncio.run(scenario(stack))
    log = (tmp_path / "log").read_text()
    assert "XGBoost job 2, round 1: allreduce" in log
    assert "WARNING" not in log


def request(sequence, rank, value=1, dtype=6):
    """An int32 sum, or with `value` as bytes, whatever those are."""
    data = value if isinstance(value, bytes) else np.int32(value).tobytes()
    size = bytes([len(data) & 0x7F | 0x80, len(data) >> 7])
    return bytes([8, sequence, 16, rank, 32, dtype, 40, 2, 26]) + size + data


class Client:
    def __init__(self, channel):
        self._channel = channel

    def call(self, message, method="Allreduce"):
        return self._channel.unary_unary(f"/{SERVICE}/{method}")(message)

    async def refusal(self, message, method="Allreduce"):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await self.call(message, method)
        return caught.value.code(), caught.value.details()


@contextlib.asynccontextmanager
async def client(server, tls=None):
    address, options = server.xgboost_address, [("grpc.enable_http_proxy", 0)]
    if tls is None:
        channel = grpc.aio.insecure_channel(address, options)
    else:
        files = (Path(path).read_bytes() for path in (tls.ca, tls.key, tls.cert))
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
    async with channel:
        yield Client(channel)


async def sum_of(call):
    return int(np.frombuffer(await call, np.int32, offset=2)[0])


async def test_bad_calls_are_refused_and_the_round_goes_on():
    async with (
        FederatedServer(2, xgboost_port=0, max_message_bytes=4096) as server,
        client(server) as peer,
    ):
        for sequence in (0, 1):
            await asyncio.gather(*(peer.call(request(sequence, rank)) for rank in (0, 1)))
        waiting = peer.call(request(2, 0, 10))
        await until(lambda: server._xgboost._running.rounds.inputs)
        for message, status, words in [
            (request(2, 0), Status.INVALID_ARGUMENT, "rank 0 is at work already"),
            (request(2, 7), Status.INVALID_ARGUMENT, "rank must be from 0 to 1"),
            (request(1, 1), Status.FAILED_PRECONDITION, "stale"),
            (request(9, 1), Status.FAILED_PRECONDITION, "only at round 3"),
            (request(2, 1, b"odd"), Status.INVALID_ARGUMENT, "whole number"),
            (request(2, 1, dtype=99), Status.INVALID_ARGUMENT, "unknown data type"),
            (request(2, 1, dtype=3), Status.UNIMPLEMENTED, "long double"),
            (request(2, 1, bytes(8000)), Status.RESOURCE_EXHAUSTED, "larger than max"),
            (request(2, 1)[:-1], Status.INVALID_ARGUMENT, "not a message"),
            (b"\xff" * 30, Status.INVALID_ARGUMENT, "not a message"),
        ]:
            code, details = await peer.refusal(message)
            assert (code, words in details) == (status, True), details
        stray = asyncio.create_task(peer.refusal(request(0, 1)))
        await until(lambda: server._xgboost._starting.rounds.inputs)
        assert await sum_of(peer.call(request(2, 1, 5))) == await sum_of(waiting) == 15
        assert "rank 1 is at work already" in (await stray)[1]


async def test_gathers_join_in_rank_order_and_only_allgatherv_takes_any_sizes():
    async with FederatedServer(2, xgboost_port=0) as server, client(server) as peer:
        for sequence, method, last in [(0, "Allgather", b"b"), (1, "AllgatherV", b"bcd")]:
            calls = [peer.call(request(sequence, *each), method) for each in [(1, last), (0, b"a")]]
            assert [(await call)[2:] for call in calls] == [b"a" + last] * 2
        uneven = [peer.refusal(request(2, rank, bytes(rank)), "Allgather") for rank in (0, 1)]
        for _, details in await asyncio.gather(*uneven):
            assert "rank 0 passed 0 bytes, rank 1 passed 1 bytes" in details


async def test_the_deadline_names_the_missing_worker_in_job_after_job():
    async with (
        FederatedServer(2, round_timeout=0.05, xgboost_port=0) as server,
        client(server) as peer,
    ):
        for rank in (0, 1):
            code, details = await peer.refusal(request(0, rank))
            assert code == Status.DEADLINE_EXCEEDED
            assert f"without rank {1 - rank}" in details


async def test_a_worker_that_gave_up_is_not_counted_and_stopping_fails_the_rest():
    async with FederatedServer(2, xgboost_port=0) as server, client(server) as peer:
        inputs = server._xgboost._starting.rounds.inputs
        gone = peer.call(request(0, 0, 100))
        await until(lambda: inputs)
        gone.cancel()
        await until(lambda: not inputs)
        calls = [peer.call(request(0, rank)) for rank in (0, 1)]
        assert [await sum_of(call) for call in calls] == [2, 2]
        waiting = asyncio.create_task(peer.refusal(request(1, 0)))
        await until(lambda: inputs)
        await server.close()
        assert await waiting == (Status.UNAVAILABLE, "the federated server was stopped")


async def test_only_the_named_certificate_speaks_for_a_worker(tmp_path):
    issue, foreign = certificates(tmp_path), certificates(tmp_path)
    ours = issue()
    expired = issue(
        "a.test", not_before=datetime.datetime(2001, 1, 1), not_after=datetime.datetime(2002, 1, 1)
    )
    async with FederatedServer(1, names=["a.test"], tls=ours, xgboost_port=0) as server:
        for tls, status in [
            (issue("b.test"), Status.PERMISSION_DENIED),
            (issue("b.test", common_name="a.test"), Status.PERMISSION_DENIED),
            (expired, Status.UNAVAILABLE),
            (foreign("a.test", trusting=ours), Status.UNAVAILABLE),
            (None, Status.UNAVAILABLE),
        ]:
            async with client(server, tls) as peer:
                assert (await peer.refusal(request(0, 0)))[0] == status
        for tls in (issue("a.test"), issue(common_name="a.test")):
            async with client(server, tls) as peer:
                assert await sum_of(peer.call(request(0, 0, 7))) == 7


async def test_a_token_alone_does_not_open_the_port_beyond_loopback():
    with pytest.raises(aiocomm.ConfigError, match="cannot present a token"):
        async with FederatedServer(2, host="0.0.0.0", token="secret", xgboost_port=0):
            pass


@pytest.mark.parametrize("delay", range(4))
async def test_a_cancelled_start_closes_the_port(delay, monkeypatch):
    start, made = grpc.aio._server.Server.start, []

    def cancel_after(turns):
        if turns:
            asyncio.get_running_loop().call_soon(cancel_after, turns - 1)
        else:
            entering.cancel()

    async def start_and_cancel(grpc_server):
        made.append(grpc_server)  # Collecting it could hide a leak.
        cancel_after(delay)
        await start(grpc_server)

    monkeypatch.setattr(grpc.aio._server.Server, "start", start_and_cancel)
    server = FederatedServer(1, xgboost_port=0)
    entering = asyncio.create_task(server.__aenter__())
    await asyncio.wait([entering])
    await server.close()
    assert not made[0]._server.is_running()


async def test_two_servers_cannot_share_the_port():
    async with FederatedServer(2, xgboost_port=0) as first:
        port = int(first.xgboost_address.rpartition(":")[2])
        with pytest.raises(aiocomm.ConfigError, match="cannot open the XGBoost port"):
            async with FederatedServer(2, xgboost_port=port):
                pass
