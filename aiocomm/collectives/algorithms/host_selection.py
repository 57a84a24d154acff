"""Which algorithm each collective uses when all ranks share one segment of memory.

Every choice here adds in rank order, so they all give the same bits. A sync costs far more when the
ranks outnumber the cores, since each must then be switched in, so *crowded* ranks sync less often.
"""

from __future__ import annotations

import os

from aiocomm._fast import ENVELOPE_BYTES, SEGMENT_FAN, Phase
from aiocomm.collectives.algorithms import host, scan, trees
from aiocomm.collectives.algorithms.host import Host, Transfers, slot_bytes
from aiocomm.collectives.algorithms.placement import parties
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import CACHE_LINE, INPUT, OUTPUT

_KIB = 1 << 10


def T(name, default):
    return int(os.environ.get("T_" + name, default))


def plan_on_one_host(
    rank: int,
    size: int,
    is_crowded: bool,
    name: str,
    root: int,
    nbytes: int,
    phase: Phase,
    is_half: bool,
) -> Plan:
    if name in ("allreduce", "reduce", "reduce_scatter", "scan"):
        return _reduction(rank, size, is_crowded, name, root, nbytes, phase, is_half)
    sources, dests = parties(name, root, size)
    slots = size - 1 if dests is not None and len(dests) > 1 else 1
    is_one_way = name in ("broadcast", "scatter", "gather")
    if phase == Phase.OPENING:
        plan, algorithm = Plan(rank), host.show_records
        riding = T("RIDE", 256 if is_crowded else 64) * _KIB
        plan.riding_bytes = min(riding, slot_bytes(slots) - ENVELOPE_BYTES - CACHE_LINE)
        plan.records = size
    elif phase == Phase.READING:
        plan, algorithm = Plan(rank, nbytes, T("PULLSLICE", 1024) * _KIB), host.pull_from_sources
    else:
        slice_bytes = T("SLICE", 512) * _KIB
        if is_one_way and not is_crowded:
            # Several slices even for a middling size, so that writing one overlaps reading the last.
            slice_bytes = min(max(nbytes // 8, 16 * _KIB), T("SLICE", 128) * _KIB)
        plan = Plan(rank, nbytes, min(slice_bytes, slot_bytes(slots)))
        algorithm = host.copy_through_stages
    everyone = Host(plan, range(size))
    algorithm(everyone, Transfers(everyone, sources, dests))
    return plan


def _reduction(
    rank: int,
    size: int,
    is_crowded: bool,
    name: str,
    root: int,
    nbytes: int,
    phase: Phase,
    is_half: bool,
) -> Plan:
    reads_inputs = phase in (Phase.READING, Phase.READING_IN_PLACE)
    slice_bytes = min(max(T("RSLICE", 256) * _KIB, size * 32 * _KIB), 1024 * _KIB)
    one_step_bytes = T("ONE", 128 if is_crowded else 16) * _KIB

    def ranks(slice_bytes: int = slice_bytes, depth: int = 0) -> Host:
        return Host(Plan(rank, nbytes, slice_bytes, depth), range(size), reads_inputs)

    is_small = size <= SEGMENT_FAN and nbytes * size <= one_step_bytes
    if phase == Phase.MAPPING:
        host.map_inputs(everyone := ranks())
    elif name == "reduce_scatter":
        everyone = ranks(min(slice_bytes // size, slot_bytes(size - 1)))
        everyone.plan.slices_parts = True
        parts = {owner: INPUT.rows_of(owner) for owner in range(size)}
        host.reduce_blocks(everyone, parts, OUTPUT.rows_of(rank))
    elif name == "scan" and (size <= 4 or is_half or nbytes <= 4 * _KIB):
        host.reduce_prefix(
            everyone := ranks(min(max(nbytes // 4, 16 * _KIB), 128 * _KIB)), rank + 1
        )
    elif name == "scan":
        everyone = ranks(depth=2)
        with trees.confirmed(
            everyone.plan, trees.k_nomial_tree(range(size)[::-1], rank, trees.WIDE)
        ):
            scan.chain_scan(everyone)
    elif name == "reduce" and (size <= T("ROOTED", 2) or nbytes * size <= one_step_bytes):
        everyone = ranks(nbytes if size > 2 else min(max(nbytes // 8, 16 * _KIB), 128 * _KIB))
        host.reduce_blocks(everyone, {root: INPUT}, OUTPUT)
    elif (
        name == "allreduce"
        and phase != Phase.READING_IN_PLACE
        and (is_small or (size == 2 and reads_inputs))
    ):
        host.reduce_prefix(everyone := ranks(), size)
    else:
        owners = range(max(1, min(size, nbytes // (2 * _KIB))))
        host.sliced_reduce(everyone := ranks(), owners, [root] if name == "reduce" else range(size))
    if reads_inputs:
        everyone.finish_reading()
    return everyone.plan
