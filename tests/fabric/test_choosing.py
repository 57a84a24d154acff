"""The `fabric` option, and what the handshake makes of it."""

import contextlib
import subprocess
import sys

import pytest

import aiocomm
from aiocomm import ConfigError, NotSupportedError, Worker
from aiocomm.testing import CONFORMANCE_CHECKS, endpoint_pair
from aiocomm.transports import UnavailableError
from aiocomm.transports.fabric import providers
from tests.support import certificates, peer_process

TCP = "tcp;ofi_rxm"


@pytest.fixture
def no_hardware():
    with contextlib.suppress(UnavailableError):
        pytest.skip(f"this machine has {providers.choose(Worker(fabric='auto')._options)}")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "aiocomm", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("given", "read"),
    [(" AUTO\r\n", "auto"), ("Verbs; ofi_rxm", "verbs;ofi_rxm"), ("no", "off"), (None, "off")],
)
def test_the_option_is_read_as_people_type_it(given, read):
    assert Worker(fabric=given).get_option("fabric") == read


@pytest.mark.parametrize("given", [True, "on", "", "^shm", "efa,cxi", 7, "x" * 100])
def test_what_names_no_provider_is_refused(given):
    with pytest.raises(ConfigError, match="not off, auto or the name of a libfabric provider"):
        Worker(fabric=given)


@pytest.mark.sampled("uvloop")
@pytest.mark.parametrize("check", CONFORMANCE_CHECKS, ids=lambda check: check.__name__)
async def test_it_conforms(provider, check):
    await check("ofi")


async def test_with_off_libfabric_is_never_loaded(monkeypatch):
    monkeypatch.delenv("AIOCOMM_FABRIC", raising=False)
    # Other libraries may come from a folder that is named libfabric.
    body = """
        from aiocomm.testing import endpoint_pair
        for transport, fabric in ("tcp", {}), ("ofi", {"fabric": TCP}):
            async with endpoint_pair(transport, **fabric):
                print("/libfabric.so" in open("/proc/self/maps").read())
    """
    async with peer_process(body, TCP=TCP) as process:
        assert [await process.line(), await process.line()] == ["False", "True"]
        assert await process.wait() == 0


async def test_without_libfabric_auto_falls_back_and_a_name_is_refused(tmp_path, monkeypatch):
    (tmp_path / "libfabric.so.1").write_text("the loader stops at this")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    body = """
        from aiocomm.testing import endpoint_pair
        async with endpoint_pair("tcp", fabric="auto") as pair:
            print(pair.client.statistics().fallback_reason)
        try:
            await aiocomm.Worker(fabric="efa").start()
        except aiocomm.NotSupportedError as error:
            print(error)
    """
    async with peer_process(body) as process:
        assert (await process.line()).startswith("ofi: libfabric cannot be loaded")
        assert "install it" in await process.line()
    assert "libfabric cannot be loaded" in command("info").stdout


async def test_a_missing_provider_is_refused_at_the_start_with_those_that_there_are():
    worker = Worker(fabric="nonesuch")
    with pytest.raises(NotSupportedError, match=f"no usable provider 'nonesuch'.*{TCP}"):
        await worker.start()
    worker.set_option("fabric", TCP)
    async with worker:
        assert worker.statistics().transports == ("shm", "ofi", "tcp")


@pytest.mark.usefixtures("no_hardware")
async def test_auto_takes_no_software_provider():
    async with endpoint_pair("tcp", fabric="auto") as pair:
        assert "finds no hardware provider" in pair.client.statistics().fallback_reason


async def test_shared_memory_comes_first():
    async with endpoint_pair("shm", fabric=TCP, shared_memory=True) as pair:
        assert pair.server.transport == "shm"


@pytest.mark.parametrize(
    ("dialling", "listening", "reason"),
    [
        (TCP, "off", "ofi: the peer: off"),
        (TCP, "shm", "ofi: the peer: it uses shm"),
        ("off", TCP, "off"),
    ],
)
async def test_workers_that_differ_use_tcp(dialling, listening, reason):
    async with (
        Worker(fabric=dialling, shared_memory=False) as one,
        Worker(fabric=listening) as other,
    ):
        endpoint = await one.connect(await other.listen())
        assert endpoint.transport == (await other.accept()).transport == "tcp"
        assert reason in endpoint.statistics().fallback_reason


async def test_with_tls_only_a_named_fabric_is_used(tmp_path):
    tls = certificates(tmp_path)()
    async with endpoint_pair("tls", fabric="auto", tls=tls) as pair:
        assert "not encrypted" in pair.client.statistics().fallback_reason
    async with endpoint_pair("ofi", fabric=TCP, tls=tls) as (client, server):
        client._link.port.close()  # The detour is inside TLS.
        await client.send(data := bytes(range(256)) * 200)
        assert await server.recv() == data and client._link.detoured_packets


async def test_a_software_provider_claims_no_feature_of_a_device(provider):
    async with endpoint_pair("ofi") as pair:
        reports = [pair.client.get_option(f"emulated_{x}") for x in ("read", "write", "atomics")]
        assert reports == [False, False, True] and pair.client.peer.device_version == 0
    for feature in "use_device_rdma", "sendrecv_in_order_128", "write_in_order_128":
        with pytest.raises(NotSupportedError, match=f"lacks {feature}"):
            await aiocomm.Worker(**{feature: True}).start()


def test_info_says_why_each_provider_is_or_is_not_used(monkeypatch):
    monkeypatch.setenv("AIOCOMM_FABRIC", "shm")
    monkeypatch.setenv("COLUMNS", "200")
    lines = [" ".join(line.split()) for line in command("info").stdout.splitlines()]
    assert {"shm used", f"{TCP} usable, but fabric is 'shm'", "transports shm, ofi, tcp"} <= {
        *lines
    }
    assert any(line.startswith("udp not usable") for line in lines)


def test_one_command_checks_and_measures_a_fabric(provider):
    alone = command("fabric")
    assert alone.returncode == 0 and f"over {provider} on " in alone.stdout, alone.stderr
    assert "arrive intact" in alone.stdout and alone.stdout.count("GB/s") == 5


def test_the_command_checks_each_rank_of_a_job():
    job = command("run", "-n3", "-m", "aiocomm", "fabric", "shm")
    assert job.returncode == 0 and job.stdout.count("arrive intact") == 2, job.stderr


@pytest.mark.usefixtures("no_hardware")
def test_the_command_fails_without_a_fabric():
    result = command("fabric", "auto")
    assert result.returncode == 1 and "no hardware provider" in result.stderr
