"""Which algorithm each collective uses when all ranks share one segment of memory.

Every choice here adds in rank order, so they all give the same bits. A sync costs far more when the
ranks outnumber the cores, since each must then be switched in, so *crowded* ranks sync less often.
"""

from __future__ import annotations

from aiocomm._fast import ENVELOPE_BYTES, SEGMENT_FAN, Phase
from aiocomm.collectives.algorithms import host, scan, trees
from aiocomm.collectives.algorithms.host import Host, Transfers, slot_bytes
from aiocomm.collectives.algorithms.placement import parties
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import CACHE_LINE, INPUT, OUTPUT

_KIB = 1 << 10
_SLICE_BYTES = 1024 * _KIB
_STAGED_MOVE_BYTES = 512 * _KIB
_LEAST_BLOCK_BYTES = 2 * _KIB
"""Less than this is not worth giving to another rank to reduce."""
_FEW = 4
"""Up to this many ranks, it can pay for one rank to read all of every other's large input."""


class HostPlanner:
    def __init__(self, rank: int, size: int, is_crowded: bool) -> None:
        self._rank, self._size, self._is_crowded = rank, size, is_crowded

    def __call__(self, name: str, root: int, nbytes: int, phase: Phase, is_half: bool) -> Plan:
        if name not in ("allreduce", "reduce", "reduce_scatter", "scan"):
            return self._move(name, root, nbytes, phase)
        if phase == Phase.MAPPING:
            host.map_inputs(everyone := self._host(nbytes, phase))
        elif name == "allreduce":
            everyone = self._allreduce(nbytes, phase)
        elif name == "reduce":
            everyone = self._reduce(nbytes, phase, root)
        elif name == "reduce_scatter":
            everyone = self._reduce_scatter(nbytes, phase)
        else:
            everyone = self._scan(nbytes, phase, is_half)
        if everyone.reads_inputs:
            everyone.finish_reading()
        return everyone.plan

    def _move(self, name: str, root: int, nbytes: int, phase: Phase) -> Plan:
        sources, dests = parties(name, root, self._size)
        room = slot_bytes(self._size - 1 if dests is not None and len(dests) > 1 else 1)
        if phase == Phase.OPENING:
            plan, algorithm = Plan(self._rank), host.show_records
            riding = (256 if self._is_crowded and name != "alltoall" else 64) * _KIB
            plan.riding_bytes = min(riding, room - ENVELOPE_BYTES - CACHE_LINE)
            plan.records = self._size
        elif phase == Phase.READING:
            plan, algorithm = Plan(self._rank, nbytes, _SLICE_BYTES), host.pull_from_sources
        else:
            is_one_way = name in ("broadcast", "scatter", "gather") and not self._is_crowded
            slice_bytes = _overlapping(nbytes) if is_one_way else _STAGED_MOVE_BYTES
            plan = Plan(self._rank, nbytes, min(slice_bytes, room))
            algorithm = host.copy_through_stages
        everyone = Host(plan, range(self._size))
        algorithm(everyone, Transfers(everyone, sources, dests))
        return plan

    def _allreduce(self, nbytes: int, phase: Phase) -> Host:
        everyone, size = self._host(nbytes, phase), self._size
        if phase != Phase.READING_IN_PLACE and (
            (size <= SEGMENT_FAN and self._fits_one_sync(nbytes))
            or (size == 2 and everyone.reads_inputs)
        ):
            host.reduce_prefix(everyone, size)
        else:
            host.sliced_reduce(everyone, self._owners(nbytes), range(size))
        return everyone

    def _reduce(self, nbytes: int, phase: Phase, root: int) -> Host:
        is_pair = self._size == 2
        everyone = self._host(nbytes, phase, _overlapping(nbytes) if is_pair else _SLICE_BYTES)
        spares_a_sync = self._is_crowded and self._size <= _FEW and nbytes <= _SLICE_BYTES
        if is_pair or spares_a_sync or self._fits_one_sync(nbytes):
            host.reduce_blocks(everyone, {root: INPUT}, OUTPUT)
        else:
            host.sliced_reduce(everyone, self._owners(nbytes), [root])
        return everyone

    def _reduce_scatter(self, each: int, phase: Phase) -> Host:
        size = self._size
        everyone = self._host(each, phase, min(_SLICE_BYTES // size, slot_bytes(size - 1)))
        everyone.plan.slices_parts = True
        parts = {owner: INPUT.rows_of(owner) for owner in range(size)}
        host.reduce_blocks(everyone, parts, OUTPUT.rows_of(self._rank))
        return everyone

    def _scan(self, nbytes: int, phase: Phase, is_half: bool) -> Host:
        if self._size <= _FEW or is_half or nbytes <= 4 * _KIB or self._fits_one_sync(nbytes):
            everyone = self._host(nbytes, phase, _overlapping(2 * nbytes))
            host.reduce_prefix(everyone, self._rank + 1)
            return everyone
        everyone = self._host(nbytes, phase, 256 * _KIB, depth=2)
        from_last = trees.k_nomial_tree(range(self._size)[::-1], self._rank, trees.WIDE)
        with trees.confirmed(everyone.plan, from_last):
            scan.chain_scan(everyone)
        return everyone

    def _host(
        self, nbytes: int, phase: Phase, slice_bytes: int = _SLICE_BYTES, depth: int = 0
    ) -> Host:
        reads_inputs = phase in (Phase.READING, Phase.READING_IN_PLACE)
        return Host(Plan(self._rank, nbytes, slice_bytes, depth), range(self._size), reads_inputs)

    def _fits_one_sync(self, nbytes: int) -> bool:
        """Whether reading every rank's input costs less than sharing that out and syncing again."""
        return nbytes * self._size <= (128 if self._is_crowded else 16) * _KIB

    def _owners(self, nbytes: int) -> range:
        return range(max(1, min(self._size, nbytes // _LEAST_BLOCK_BYTES)))


def _overlapping(nbytes: int) -> int:
    """Slice even a middling size, so that one rank writes a slice while another reads the last."""
    return min(max(nbytes // 8, 16 * _KIB), 128 * _KIB)
