"""One rank, which follows its plans' steps as the engine's executor does."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

from aiocomm._fast import Action, Phase, Space, When
from aiocomm.collectives.algorithms.plan import Plan, Step
from aiocomm.collectives.algorithms.regions import Region
from tests.collectives.virtual.calls import planned_bytes
from tests.collectives.virtual.memory import Arriving, Piece, PlanError, folded
from tests.collectives.virtual.network import (
    MEMORY_BYTES_PER_SECOND,
    SECONDS_PER_MESSAGE,
    Event,
    Message,
    Network,
    News,
)
from tests.collectives.virtual.workspace import Place, Record, Workspace

Planning: TypeAlias = Callable[[str, int, int, int, bool], Plan]
_WORTH_MAPPING = 8 << 10
_ADDRESS_BYTES = 8


class _Started(NamedTuple):
    step: Step
    message: Message
    place: Place | None
    """The memory that it uses until it is waited for."""
    is_send: bool


class Executor:
    def __init__(self, workspace: Workspace, planner: Planning, network: Network) -> None:
        self.workspace, self._planner, self._network = workspace, planner, network
        self.rank, self._call = workspace.rank, workspace.call
        self.clock, self.news = 0.0, News(1 << self.rank)
        self.step: Step | None = None
        self.peers: set[int] = set()
        self.sent = self.received = self.read_from_peers = self.memory = 0
        self._started: dict[tuple[int, int], _Started] = {}
        self._held = self._taken = 0

    def run(self) -> Iterator[Event]:
        """Go through the phases of the call, and yield each event that must be waited for."""
        workspace, call = self.workspace, self._call
        is_one_host = len(workspace.host.members) == workspace.size > 1
        if workspace.is_reduction:
            phase, may_map = Phase.COPYING, is_one_host and call.name != "scan"
            if call.is_shared and may_map and call.nbytes >= _WORTH_MAPPING:
                yield from self._follow(Phase.MAPPING, 0)
                phase = Phase.READING_IN_PLACE if call.in_place else Phase.READING
            yield from self._follow(phase, call.nbytes)
            return
        yield from self._follow(Phase.OPENING, 0)
        workspace.land()
        pieces = [*workspace.outgoing.values(), *workspace.incoming.values()]
        rest = max((memory.size for memory in pieces), default=0)
        if is_one_host:
            rest = -(-workspace.host.step(1).news.most // mmap.PAGESIZE) * mmap.PAGESIZE
        phase = Phase.READING if is_one_host else Phase.COPYING
        if rest and not (yield from self._follow(phase, rest)):
            yield from self._follow(Phase.COPYING, rest)

    def _follow(self, phase: Phase, total: int) -> Generator[Event, None, bool]:
        """Run one schedule. Returns false if the ranks could not read each other's memory."""
        workspace, call, longest = self.workspace, self._call, total
        if call.name == "reduce_scatter" and total:
            longest = call.part(0, workspace.size)[1]
        plan = self._planner(call.name, call.root, planned_bytes(longest), phase, call.is_half)
        steps = plan.finish()
        depth = max((step.lag for step in steps), default=0)
        workspace.load(plan, depth, longest if plan.slices_parts else total)
        if phase is Phase.OPENING:
            dests = call.dests_of(self.rank, workspace.size)
            most = max((workspace.rest(self.rank, dest) for dest in dests), default=0)
            self.news = self.news._replace(most=most)
        self._hold(scratch := workspace.slices_in_flight * plan.scratch_bytes)
        slices = workspace.slices
        only = {When.FIRST: 0, When.LAST: slices - 1}
        for iteration in range(slices + depth):
            for step in steps:
                index = iteration - step.lag
                if not 0 <= index < slices or only.get(step.when, index) != index:
                    continue
                self.step = step
                if step.action is Action.WAIT:
                    yield from self._wait(step, index)
                elif step.action is not Action.SYNC:
                    _ACTIONS[step.action](self, step, index)
                elif not (yield from self._sync()):
                    return False
        self.step = None
        if self._started or workspace.has_published:
            raise PlanError("a schedule ends with a message or a sync under way")
        self._hold(-scratch)
        return True

    def _hold(self, nbytes: int) -> None:
        self._held += nbytes
        self.memory = max(self.memory, self._held)

    def _until(self, event: Event) -> Iterator[Event]:
        while event.time is None:
            yield event
        self.clock = max(self.clock, event.time)

    # Within this rank.

    def _read(self, region: Region, place: Place, length: int) -> list[Piece]:
        pieces = place[0].read(place[1], length)
        self.clock += length / MEMORY_BYTES_PER_SECOND
        if region.space is Space.STAGE:
            self.read_from_peers += length
        elif region.space is Space.PEER_INPUT:
            self._note_peer_read(place, pieces)
        return pieces

    def _note_peer_read(self, place: Place, pieces: list[Piece]) -> None:
        workspace = self.workspace
        step = workspace.host.step(workspace.syncs + 1 + workspace.has_published)
        step.peer_reads.append((place[0], place[1], pieces))
        self.read_from_peers += place[2]

    def _copy(self, step: Step, index: int) -> None:
        target, source = (self.workspace.locate(region, index) for region in step.regions)
        target[0].write(target[1], self._read(step.regions[1], source, min(target[2], source[2])))

    def _fold(self, step: Step, index: int) -> None:
        target, also, *inputs = step.regions
        locate = self.workspace.locate
        memory, address, length = locate(target, index)
        if length:
            pieces = [self._read(region, locate(region, index), length) for region in inputs]
            memory.write(address, sums := folded(pieces, step.divisor))
            if also.space is not Space.NOTHING:
                memory, address, _ = locate(also, index)
                memory.write(address, sums)

    # Messages.

    def _start(self, step: Step, index: int, place: Place | None, is_send: bool) -> Message:
        slot = step.message, index % self.workspace.slices_in_flight
        if slot in self._started:
            raise PlanError("a message's slot is used again before it has been waited for")
        self.clock += SECONDS_PER_MESSAGE
        self.peers.add(step.peer)
        source, dest = (self.rank, step.peer) if is_send else (step.peer, self.rank)
        message = self._network.post(self.clock, source, dest, step.channel, is_send)
        self._started[slot] = _Started(step, message, place, is_send)
        if is_send:
            heard, rounds, hops, most = self.news
            message.news = News(heard, rounds + 1, hops + self._network.crosses(source, dest), most)
            message.sender_had_taken = self._taken
        return message

    def _send(self, step: Step, index: int) -> None:
        workspace = self.workspace
        place = workspace.locate(step.regions[0], index)
        if place[2] or workspace.is_reduction:
            pieces = self._read(step.regions[0], place, place[2])
            # In place, the engine sends a copy of a payload that is about to be overwritten.
            is_copied = workspace.overwrites_in_step
            self._hold(place[2] * is_copied)
            message = self._start(step, index, None if is_copied else place, True)
            message.nbytes, message.contents = place[2], pieces

    def _send_records(self, step: Step, index: int) -> None:
        records = list(map(self.workspace.record, step.records))
        nbytes = sum(record.nbytes for record in records)
        self.clock += nbytes / MEMORY_BYTES_PER_SECOND
        self._hold(nbytes)
        message = self._start(step, index, None, True)
        message.nbytes, message.contents, message.has_records = nbytes, records, True

    def _receive(self, step: Step, index: int) -> None:
        memory, address, length = place = self.workspace.locate(step.regions[0], index)
        if length or self.workspace.is_reduction:
            message = self._start(step, index, place, False)
            memory.write(address, [(length, Arriving(message), 0)] if length else [])

    def _receive_records(self, step: Step, index: int) -> None:
        self._start(step, index, None, False)

    def _wait(self, step: Step, index: int) -> Iterator[Event]:
        ring = index % self.workspace.slices_in_flight
        numbers = range(step.message, step.message + step.messages)
        ended = [self._started.pop((n, ring)) for n in numbers if (n, ring) in self._started]
        for started in ended:
            event = started.message.sent if started.is_send else started.message.arrived
            self.step = started.step
            yield from self._until(event)
        # Sends are first, while it can still be seen which receive has taken over their memory.
        for started in sorted(ended, key=lambda started: not started.is_send):
            self.step = started.step
            (self._end_send if started.is_send else self._take)(started)

    def _end_send(self, started: _Started) -> None:
        message, place = started.message, started.place
        self.sent += message.nbytes
        if place is None:
            self._hold(0 if message.has_records else -message.nbytes)
        elif (pieces := place[0].peek(*place[1:])) != message.contents and not all(
            _is_answer(contents, message) for _, contents, _ in pieces
        ):
            raise PlanError(f"{place[0].name} is written while a send still reads it")

    def _take(self, started: _Started) -> None:
        step, message, place, _ = started
        self.news = self.news.merged(message.news)
        self.received += message.nbytes
        self._taken += 1
        message.taken_as = self._taken
        if message.has_records != (place is None):
            raise PlanError("records and data are mixed up on one channel")
        if place is None:
            if len(message.contents) != len(step.records):
                raise PlanError(f"{len(message.contents)} records come, not {len(step.records)}")
            self.workspace.records.update(zip(step.records, message.contents, strict=True))
            self._hold(message.nbytes)
            return
        memory, address, length = place
        if length != message.nbytes:
            raise PlanError(f"{message.nbytes} bytes are sent where {length} are expected")
        if length and memory.peek(address, length) != [(length, Arriving(message), 0)]:
            raise PlanError(f"{memory.name} is written while a receive is filling it")
        memory.write(address, message.contents)
        self.clock += length / MEMORY_BYTES_PER_SECOND

    # The host's segment.

    def _publish(self, step: Step | None = None, index: int = 0) -> None:
        workspace = self.workspace
        if workspace.has_published:
            raise PlanError("a rank publishes twice for one sync")
        workspace.has_published = True
        workspace.host.step(workspace.syncs + 1).publish(self.clock, self.news)

    def _sync(self) -> Generator[Event, None, bool]:
        workspace = self.workspace
        if len(workspace.host.members) == 1:
            raise PlanError("a rank that has no segment syncs")
        if not workspace.has_published:
            self._publish()
        step = workspace.host.step(workspace.syncs + 1)
        yield from self._until(step.passed)
        workspace.syncs, workspace.has_published = workspace.syncs + 1, False
        self.news = self.news.merged(step.news)
        return not step.is_unreadable

    def _show_record(self, step: Step, index: int) -> None:
        record, staged = self.workspace.record(step.records[0]), step.regions[0]
        self.workspace.stage(staged).write(staged.place, [(record.nbytes, record, 0)])
        self.clock += record.nbytes / MEMORY_BYTES_PER_SECOND

    def _read_record(self, step: Step, index: int) -> None:
        workspace, staged = self.workspace, step.regions[0]
        length, record, offset = workspace.stage(staged).piece_at(staged.place)
        if not isinstance(record, Record) or (length, offset) != (record.nbytes, 0):
            raise PlanError("a stage has no whole record where one is read")
        workspace.records[step.records[0]], workspace.records_sync = record, workspace.syncs
        self.read_from_peers += length
        self.clock += length / MEMORY_BYTES_PER_SECOND

    def _expose(self, step: Step, index: int) -> None:
        workspace, (staged, payload) = self.workspace, step.regions
        memory = workspace.outgoing.get(payload.owner)
        workspace.stage(staged).write(staged.place, [(_ADDRESS_BYTES, [memory], 0)])
        if memory is not None and workspace.overwrites_in_step:
            workspace.host.step(workspace.syncs + 1).is_unreadable = True

    def _pull(self, step: Step, index: int) -> None:
        workspace, (target, staged) = self.workspace, step.regions
        memory, address, length = workspace.locate(target, index)
        [(_, exposed, _)] = workspace.stage(staged).read(staged.place, _ADDRESS_BYTES)
        if length:
            assert isinstance(exposed, list)
            place = exposed[0], address, length
            memory.write(address, pieces := self._read(target, place, length))
            self._note_peer_read(place, pieces)


def _is_answer(contents: object, message: Message) -> bool:
    """Whether `contents` are those of a message that left only once `message` had been taken."""
    answer = contents.receive if isinstance(contents, Arriving) else None
    return (
        isinstance(answer, Message)
        and answer.source == message.dest
        and 0 < message.taken_as <= answer.sender_had_taken
    )


_ACTIONS: dict[Action, Callable[[Executor, Step, int], None]] = {
    Action.COPY: Executor._copy,
    Action.FOLD: Executor._fold,
    Action.SEND: Executor._send,
    Action.RECEIVE: Executor._receive,
    Action.SEND_RECORDS: Executor._send_records,
    Action.RECEIVE_RECORDS: Executor._receive_records,
    Action.SHOW_RECORD: Executor._show_record,
    Action.READ_RECORD: Executor._read_record,
    Action.PUBLISH: Executor._publish,
    Action.MAP_INPUTS: lambda executor, step, index: None,
    Action.EXPOSE: Executor._expose,
    Action.PULL: Executor._pull,
}
