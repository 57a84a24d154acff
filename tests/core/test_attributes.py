"""Each transport attribute has its effect."""

import itertools
import mmap
import re
from pathlib import Path

import pytest

from aiocomm import ConfigError, NotSupportedError, StateError, Worker
from aiocomm.testing import ScriptedLink, ScriptedTransport, endpoint_pair
from aiocomm.transports import LinkStatus

HEADER_BYTES = 24
REPORTS = ["emulated_read", "emulated_write", "emulated_atomics"]
DEMANDS = [
    ("use_device_rdma", True),
    ("sendrecv_in_order_128", True),
    ("write_in_order_128", True),
    ("device_p2p", "required"),
]


@pytest.mark.parametrize("size", [1024, 1025, 5000, 65536, 70_001, (1 << 20) + 7])
async def test_messages_around_any_segment_size_arrive_intact(transport, size):
    async with endpoint_pair(transport, segment_size=size) as (client, server):
        assert client.get_option("segment_size") == server.get_option("segment_size") == size
        for length in [size - 1, size, size + 1, 2 * size + 1] * 2:
            message = (bytes(range(251)) * (length // 251 + 1))[:length]
            send = client.send(message)
            assert await server.recv() == message
            await send


async def test_the_smaller_segment_size_is_the_largest_frame(new_worker):
    scripted = ScriptedTransport()
    small, large = [await new_worker(scripted, segment_size=size) for size in (1111, 8192)]
    client = await large.connect(await small.listen())
    await client.send(bytes(5000))
    assert max(map(len, ScriptedLink.of(client).frames)) == HEADER_BYTES + 1111


def mapping_at(address):
    """The permissions and flags of this process's mapping there."""
    pattern = r"^(\w+)-(\w+) (\S+) .*?^VmFlags: ([^\n]*)"
    smaps = Path("/proc/self/smaps").read_text()
    for start, end, permissions, flags in re.findall(pattern, smaps, re.MULTILINE | re.DOTALL):
        if int(start, 16) <= address < int(end, 16):
            return permissions, flags.split()
    raise LookupError(address)


@pytest.mark.parametrize("huge_pages", [False, True])
async def test_frame_pools_are_page_aligned_and_huge_only_if_allowed(huge_pages):
    async with endpoint_pair("tcp", huge_pages=huge_pages, segment_size=70_001) as (client, _):
        await client.send(b"x")
        pool = client._engine.frames
        assert pool.slabs[0] % mmap.PAGESIZE == pool.frame_size % mmap.PAGESIZE == 0
        permissions, flags = mapping_at(pool.slabs[0])
        assert permissions == "rw-p"
        assert ("hg" in flags) == (
            huge_pages and Path("/sys/kernel/mm/transparent_hugepage").exists()
        )


async def test_a_small_shared_memory_send_makes_no_staging_copy(pair, transport):
    for size in (1, 100, 4095):
        await pair.client.send(bytes(size))
    copies = pair.client.statistics().staging_copies
    assert copies in {"shm": [0], "tcp": [3], "ofi": [3, 4]}[transport]


async def test_shared_memory_can_be_switched_off_until_the_start(other):
    worker = Worker()
    worker.set_option("shared_memory", False)
    async with worker:
        assert worker.statistics().transports == ("tcp",)
        inbound = await other.connect(await worker.listen())
        outbound = await worker.connect(await other.listen())
        assert inbound.statistics().fallback_reason == "shm: the peer: off"
        assert outbound.statistics().fallback_reason == "shared_memory is off"
        with pytest.raises(StateError):
            worker.set_option("shared_memory", True)
        with pytest.raises(StateError):
            worker.add_transport(ScriptedTransport())


async def test_attributes_and_reports_can_be_read_on_an_endpoint(transport):
    options = {"min_multi_recv": 9, "rnr_retry": 7, "device_p2p": "disabled", "huge_pages": False}
    options |= {name: False for name, value in DEMANDS if value is True}
    async with endpoint_pair(transport, **options) as (client, _):
        assert {name: client.get_option(name) for name in options} == options
        emulated = {"shm": set(), "tcp": REPORTS, "ofi": {"emulated_atomics"}}[transport]
        assert all(client.get_option(name) is (name in emulated) for name in REPORTS)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rnr_retry", -1), ("min_multi_recv", []), ("device_p2p", 1), ("segment_size", 1023)]
    + [(name, False) for name in REPORTS],
)
def test_a_bad_value_or_a_report_cannot_be_set(name, value):
    with pytest.raises(ConfigError, match=name):
        Worker().set_option(name, value)


@pytest.mark.parametrize(("least", "taken"), [(0, 10), (75, 3)])
async def test_min_multi_recv_stops_the_filling(transport, least, taken):
    async with endpoint_pair(transport, min_multi_recv=least) as (client, server):
        for _ in range(10):
            await client.send(bytes(10))
        await client.flush()
        assert len(await server.recv_many(bytearray(100))) == taken


@pytest.mark.parametrize(("rnr_retry", "queued"), [(0, 1), (5, 0)])
async def test_rnr_retry_tries_again_before_queueing(rnr_retry, queued):
    async with endpoint_pair(ScriptedTransport(), rnr_retry=rnr_retry) as (client, server):
        link = ScriptedLink.of(client)
        link.script(send_frame=itertools.repeat(LinkStatus.NO_RESOURCE, 3))
        send = client.send(b"x")
        assert link.calls["pending_add"] == queued
        assert (client.statistics().retries == 0) == (rnr_retry == 0)
        link.script(send_frame=[])
        link.resume()
        await send
        assert await server.recv() == b"x"


@pytest.mark.parametrize(("name", "value"), DEMANDS)
async def test_a_feature_needs_a_transport_that_advertises_it(name, value):
    with pytest.raises(NotSupportedError, match=name):
        await Worker(**{name: value}).start()
    async with endpoint_pair(ScriptedTransport([name]), **{name: value}) as (client, _):
        assert client.get_option(name) == value
        assert client.worker.statistics().transports == ("scripted",)


async def test_a_worker_that_demands_a_feature_never_falls_back(new_worker, other):
    demanding = await new_worker(ScriptedTransport(["use_device_rdma"]), use_device_rdma=True)
    for dialling, listening in [(demanding, other), (other, demanding)]:
        with pytest.raises(NotSupportedError, match="use_device_rdma"):
            await dialling.connect(await listening.listen())
