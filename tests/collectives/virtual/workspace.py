"""The memory that one rank's regions and records stand for, as in the engine's workspace."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from aiocomm._fast import ENVELOPE_BYTES, NOTE_BYTES, Space
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import Region, whole_lines
from tests.collectives.virtual.calls import REDUCTIONS, Call
from tests.collectives.virtual.memory import Memory, PlanError, input_of
from tests.collectives.virtual.network import SegmentStep

Place: TypeAlias = tuple[Memory, int, int]
"""Some memory, an address in it and a length."""
_NOWHERE = Memory("a buffer that this rank does not have", 0)


class Record(NamedTuple):
    source: int
    dest: int
    nbytes: int
    """The envelope, and what rides with it."""


class Host:
    """What the ranks of one segment can see of each other."""

    def __init__(self) -> None:
        self.members: list[Workspace] = []
        self.steps: list[SegmentStep] = []

    def step(self, number: int) -> SegmentStep:
        while len(self.steps) <= number:
            self.steps.append(SegmentStep(len(self.members)))
        return self.steps[number]


class Workspace:
    def __init__(self, rank: int, size: int, call: Call, host: Host) -> None:
        self.rank, self.size, self.call, self.host = rank, size, call, host
        self.seat = len(host.members)
        host.members.append(self)
        self.syncs, self.has_published = 0, False
        self.is_reduction = call.name in REDUCTIONS
        self.input = Memory("the input", call.nbytes, input_of(rank))
        self.output: Place = _NOWHERE, 0, 0
        if self.is_reduction and (call.name != "reduce" or rank == call.root):
            start, length = call.part(rank, size) if call.name == "reduce_scatter" else (0, None)
            length = call.nbytes if length is None else length
            apart = Memory("the output", length), 0, length
            self.output = (self.input, start, length) if call.in_place else apart
        self.outgoing: dict[int, Memory] = {}
        self.incoming: dict[int, Memory] = {}
        self.overwrites_in_step = False
        self.records: dict[int, Record] = {}
        self.records_sync: int | None = None
        """If the records lie in stages, the sync after which they were found."""

    def load(self, plan: Plan, depth: int, total: int) -> None:
        self.plan, self.total = plan, total
        self.slices = max(1, -(-total // plan.slice_bytes))
        self.slices_in_flight = min(self.slices, depth + 1)
        self.scratch = [
            Memory("scratch memory", plan.scratch_bytes) for _ in range(self.slices_in_flight)
        ]

    def locate(self, region: Region, index: int) -> Place:
        """Find `region` of slice number `index`."""
        space, owner, part, holds_all_parts, first, width, blocks, place, origin = region
        slice_bytes, total, part_start = self.plan.slice_bytes, self.total, 0
        start, memory = index * slice_bytes, _NOWHERE
        if space is Space.OUTGOING or space is Space.INCOMING:
            pieces = self.outgoing if space is Space.OUTGOING else self.incoming
            memory = pieces.get(owner, _NOWHERE)
            total = memory.size
        elif space is Space.NOTHING:
            total = 0
        elif part >= 0:
            part_start, total = self.call.part(part, self.size)
            part_start *= holds_all_parts
        length, skipped, held_from = max(0, min(slice_bytes, total - start)), 0, 0
        if blocks > 1:
            block = whole_lines(-(-length // blocks))
            skipped, held_from = first * block, origin * block
            length = max(0, min(width * block, length - skipped))
        offset, kept_at = part_start + start + skipped, part_start + skipped + place - held_from
        if space is Space.OWN_STAGE or space is Space.STAGE:
            return self.stage(region), kept_at, length
        if length == 0:
            return _NOWHERE, 0, 0
        if space is Space.SCRATCH:
            return self.scratch[index % self.slices_in_flight], kept_at, length
        if space is Space.INPUT:
            return self.input, offset, length
        if space is Space.OUTPUT:
            if offset + length > self.output[2]:
                raise PlanError("a region passes the end of the output")
            return self.output[0], self.output[1] + offset, length
        if space is Space.PEER_INPUT:
            return self.host.members[owner].input, offset, length
        if space is Space.RECORD:
            record = self.record(owner)
            if record.nbytes != ENVELOPE_BYTES + self.total:
                raise PlanError("an input has not ridden with its record")
            return Memory("a record", self.total, input_of(record.source)), kept_at, length
        return memory, offset, length

    def stage(self, region: Region) -> Memory:
        if self.has_published:
            raise PlanError("a stage is used between publishing and the sync")
        if region.place < NOTE_BYTES:
            raise PlanError("a slot covers its stage's note")
        if region.space is Space.OWN_STAGE:
            return self.host.step(self.syncs + 1).stages[self.seat]
        return self.host.step(self.syncs).stages[region.owner]

    # Records, and the payloads that they announce.

    def record(self, number: int) -> Record:
        if number >= 0:
            if number not in self.records:
                raise PlanError(f"record {number} is used before it has come")
            if self.records_sync not in (None, self.syncs):
                raise PlanError("a record is read from a stage after a later sync")
            return self.records[number]
        dest = -1 - number
        if dest not in self.call.dests_of(self.rank, self.size):
            raise PlanError(f"this rank has no payload number {dest}")
        if self.is_reduction and not self.is_input_intact():
            raise PlanError("the input is sent after it has been overwritten")
        nbytes = self.call.payload_bytes(self.rank, dest)
        return Record(self.rank, dest, ENVELOPE_BYTES + nbytes - self.rest(self.rank, dest))

    def rest(self, source: int, dest: int) -> int:
        """Return how much of a payload does not ride."""
        nbytes = self.call.payload_bytes(source, dest)
        return nbytes if nbytes > self.plan.riding_bytes else 0

    def is_input_intact(self) -> bool:
        size = self.input.size
        return not size or self.input.peek(0, size) == [(size, input_of(self.rank), 0)]

    def land(self) -> None:
        """Check the records that have come, and make room for what has not ridden."""
        rank, call = self.rank, self.call
        for dest in call.dests_of(rank, self.size):
            if rest := self.rest(rank, dest):
                self.outgoing[dest] = Memory("a payload", rest, (rank, dest))
        dest = rank if call.is_personal else 0
        for source in call.sources_for(rank, self.size):
            rest = self.rest(source, dest)
            nbytes = ENVELOPE_BYTES + call.payload_bytes(source, dest) - rest
            if source != rank and self.record(source) != (source, dest, nbytes):
                raise PlanError(f"{self.record(source)} has come in place of rank {source}'s")
            if not rest:
                continue
            same = source if call.is_personal else 0 if source == rank else -1
            if call.in_place and same in self.outgoing:
                self.incoming[source] = self.outgoing[same]
                self.overwrites_in_step |= source != rank
            else:
                self.incoming[source] = Memory("the room for a payload", rest)
