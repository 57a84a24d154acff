"""Checks and measures the fabric between rank 0 and each other rank of a job."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from aiocomm.collectives.communicator import Communicator
from aiocomm.core.worker import Endpoint
from aiocomm.transports.fabric.port import OfiLink

_MIB = 1 << 20
# On both sides of each way in which a payload can travel.
_CHECKED_SIZES = (0, 1, 100, 4_000, 4_100, 16_300, 16_400, 70_001, 300_001, 40 * _MIB + 1)
_MEASURED_SIZES = (8, 4 << 10, 64 << 10, _MIB, 16 * _MIB)
_BATCHES = 7
_BYTES_PER_BATCH = 64 * _MIB


@dataclass
class Finding:
    """What is known of the way to one rank."""

    rank: int
    route: str
    faults: list[str] = field(default_factory=list)
    seconds: dict[int, float] = field(default_factory=dict)
    """Half of a round trip, by the size of the message."""
    detoured_packets: int = 0


async def check_job(comm: Communicator) -> list[Finding]:
    """Every rank calls this, and gets the same findings."""
    findings = []
    for rank in range(1, comm.world_size):
        own = await _check_pair(comm, rank) if comm.rank in (0, rank) else None
        both = [each for each in await comm.allgather(own and vars(own)) if each]
        findings.append(Finding(**both[0]))
        findings[-1].faults += [each for each in both[1]["faults"] if each not in both[0]["faults"]]
        findings[-1].detoured_packets += both[1]["detoured_packets"]
    return findings


async def _check_pair(comm: Communicator, rank: int) -> Finding:
    peer = rank - comm.rank
    endpoint = comm.endpoint(peer)
    await endpoint.ready()
    link = endpoint._link
    if not isinstance(link, OfiLink) or link.port.opened is None:
        reason = endpoint.statistics().fallback_reason
        return Finding(rank, endpoint.transport, [f"the fabric is not used: {reason}"])
    finding = Finding(rank, f"{link.port.provider} on {link.port.opened.device}")
    for size in _CHECKED_SIZES:
        received = await comm.sendrecv(_pattern(comm.rank, size), peer, peer)
        if not np.array_equal(received, _pattern(peer, size)):
            finding.faults.append(f"a message of {size} bytes was damaged")
    if not await _puts_and_gets_work(comm, endpoint, peer):
        finding.faults.append("a put or a get was damaged")
    detoured_before = link.detoured_packets  # Making the patterns may have kept the peer waiting.
    for size in _MEASURED_SIZES:
        finding.seconds[size] = await _time_round_trips(comm, peer, size) / 2
    finding.detoured_packets = link.detoured_packets - detoured_before
    if reason := endpoint.statistics().fallback_reason:
        finding.faults.append(f"the fabric was given up: {reason}")
    return finding


def _pattern(rank: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(np.random.default_rng([rank, size]).bytes(size), np.uint8)


async def _puts_and_gets_work(comm: Communicator, endpoint: Endpoint, peer: int) -> bool:
    memory, written, read = np.zeros(_MIB, np.uint8), _pattern(comm.rank, _MIB), bytearray(_MIB)
    with comm.worker.expose(memory) as region:
        key = await comm.sendrecv(region.key, peer, peer)
        await endpoint.put(written, key)
        await endpoint.get(read, key)
        await comm.sendrecv(None, peer, peer)
    return read == written.tobytes() and np.array_equal(memory, _pattern(peer, _MIB))


async def _time_round_trips(comm: Communicator, peer: int, size: int) -> float:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    count, times = min(1000, _BYTES_PER_BATCH // size), []
    for _ in range(_BATCHES):
        started = time.perf_counter()
        for _ in range(count):
            if comm.rank == 0:
                await comm.send(source, peer)
            await comm.recv_into(target, peer)
            if comm.rank != 0:
                await comm.send(source, peer)
        times.append((time.perf_counter() - started) / count)
    return statistics.median(times)
