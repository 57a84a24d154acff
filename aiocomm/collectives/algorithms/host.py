"""Algorithms for the ranks that share a segment of memory.

Each rank has a *stage* there. It writes to its own, all ranks `sync`, and until the next sync they
may read each other's. Reductions add in rank order.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from aiocomm._fast import ENVELOPE_BYTES, NOTE_BYTES, STAGE_BYTES, Action, Space, When
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import (
    CACHE_LINE,
    INPUT,
    NOTHING,
    OUTPUT,
    Region,
    incoming,
    outgoing,
    whole_lines,
)
from aiocomm.collectives.algorithms.team import Team

_ADDRESS_BYTES = 8


class Host(Team):
    """With `reads_inputs`, every rank's input is a shared array that the others have mapped."""

    def __init__(self, plan: Plan, members: Sequence[int], reads_inputs: bool = False) -> None:
        super().__init__(plan, members)
        self.reads_inputs = reads_inputs

    def sync(self) -> None:
        self.plan.add(Action.SYNC)

    def stage(self, like: Region, slot: int = 0) -> Region:
        """Return room in this rank's stage, for the others to read after the next sync."""
        return like.kept_in(
            Space.OWN_STAGE, place=place_of(slot, like.capacity(self.plan.slice_bytes))
        )

    def staged(self, rank: int, like: Region, slot: int = 0) -> Region:
        """Return what `rank` had put in its stage before the last sync."""
        return self.stage(like, slot)._replace(space=Space.STAGE, owner=rank)

    def deal(self, blocks: Mapping[int, Region]) -> list[Region]:
        """Show `blocks[r]` to rank r, and return what each rank has for this one."""
        owners = list(blocks)
        if not self.reads_inputs:
            for owner in filter(blocks.__contains__, self.others):
                slot = slot_for(self.rank, owner, owners)
                self.plan.copy(self.stage(blocks[owner], slot), blocks[owner])
            self.sync()
        if self.rank not in blocks:
            return []
        own = blocks[self.rank]
        return [self._view(r, own, slot_for(r, self.rank, owners)) for r in range(self.size)]

    def show_input(self) -> list[Region]:
        """Show the input to all, and return every rank's."""
        if not self.reads_inputs:
            self.plan.copy(self.stage(INPUT), INPUT)
            self.sync()
        return [self._view(rank, INPUT, 0) for rank in range(self.size)]

    def collect(self, blocks: Mapping[int, Region]) -> None:
        """Copy into `blocks[r]` what rank r has just staged."""
        self.sync()
        for owner in filter(blocks.__contains__, self.others):
            self.plan.copy(blocks[owner], self.staged(owner, blocks[owner]))

    def finish_reading(self) -> None:
        """End a collective in which the ranks have read each other's own memory.

        After the first sync, all have finished reading. The second proves that no rank had given up
        before then, and so let its user change what was being read.
        """
        with self.plan.only(When.LAST):
            self.sync()
            self.sync()

    def _view(self, rank: int, own: Region, slot: int) -> Region:
        if rank == self.rank:
            return own
        if self.reads_inputs:
            return own._replace(space=Space.PEER_INPUT, owner=rank)
        return self.staged(rank, own, slot)


def slot_for(source: int, dest: int, dests: Sequence[int]) -> int:
    """Return which slot of its stage `source` uses for `dest`. It needs none for itself.

    `dests` is a single rank, or the ranks from 0 up.
    """
    return 0 if len(dests) == 1 else dest - (source < dest)


def place_of(slot: int, nbytes: int) -> int:
    """Return where a slot of `nbytes` starts in a stage. A tiny first one is beside the note."""
    if slot == 0 and nbytes <= CACHE_LINE:
        return NOTE_BYTES
    place = 2 * CACHE_LINE + slot * whole_lines(nbytes)
    assert place + nbytes <= STAGE_BYTES, "the slice is too large for a stage"
    return place


def slot_bytes(slots: int) -> int:
    """Return how large each of so many slots of a stage can be."""
    return (STAGE_BYTES - 2 * CACHE_LINE) // slots // CACHE_LINE * CACHE_LINE


# Reductions.


def sliced_reduce(host: Host, owners: Sequence[int], receivers: Container[int]) -> None:
    """Each of `owners` reduces one block, and the `receivers` of the result copy the blocks."""
    sums = dict(zip(owners, OUTPUT.cut(len(owners)), strict=True))
    dealt = host.deal(dict(zip(owners, INPUT.cut(len(owners)), strict=True)))
    if dealt and host.rank in receivers:
        host.plan.fold(sums[host.rank], dealt, host.size, also=host.stage(sums[host.rank]))
    elif dealt:
        host.plan.fold(host.stage(sums[host.rank]), dealt, host.size)
    host.collect(sums if host.rank in receivers else {})


def reduce_blocks(host: Host, blocks: Mapping[int, Region], target: Region) -> None:
    """Rank r reduces every rank's `blocks[r]` into its `target`."""
    if dealt := host.deal(blocks):
        host.plan.fold(target, dealt, host.size)


def reduce_prefix(host: Host, count: int) -> None:
    """Reduce the inputs of the first `count` ranks here."""
    host.plan.fold(OUTPUT, host.show_input()[:count], count)


def map_inputs(host: Host) -> None:
    """Learn where the ranks' shared arrays are, and then whether all could map them."""
    host.sync()
    host.plan.add(Action.MAP_INPUTS)
    host.sync()


# Moving data. Each of `sources` has a payload for each of `dests`, or with None, one for all.


class Transfers:
    """The payloads that this rank gives and takes, each with its slot in its source's stage."""

    def __init__(self, host: Host, sources: Container[int], dests: Sequence[int] | None) -> None:
        def slot(source: int, dest: int) -> int:
            return 0 if dests is None else slot_for(source, dest, dests)

        rank = host.rank
        is_source, is_dest = rank in sources, dests is None or rank in dests
        given = [0] if dests is None else [dest for dest in host.others if dest in dests]
        self.given = [(dest, slot(rank, dest)) for dest in given if is_source]
        self.taken = [
            (source, slot(source, rank))
            for source in reversed(host.others)
            if is_dest and source in sources
        ]
        self.own = outgoing(0 if dests is None else rank) if is_source and is_dest else None


def show_records(host: Host, transfers: Transfers) -> None:
    """Pass the envelopes, and the payloads that ride with them."""

    def record(space: Space, owner: int, slot: int) -> Region:
        place = slot * whole_lines(ENVELOPE_BYTES + host.plan.riding_bytes)
        return NOTHING.kept_in(
            space, owner, place + (2 * CACHE_LINE - ENVELOPE_BYTES if slot else NOTE_BYTES)
        )

    for dest, slot in sorted(transfers.given, reverse=True):  # Slot 0 is beside the note.
        host.plan.add(Action.SHOW_RECORD, record(Space.OWN_STAGE, 0, slot), records=[-1 - dest])
    host.sync()
    for source, slot in transfers.taken:
        host.plan.add(Action.READ_RECORD, record(Space.STAGE, source, slot), records=[source])


def copy_through_stages(host: Host, transfers: Transfers) -> None:
    """Copy a slice of each payload into the stage, and out of it at its destination."""
    plan = host.plan
    for dest, slot in transfers.given:
        plan.copy(host.stage(outgoing(dest), slot), outgoing(dest))
    if transfers.own is not None:
        plan.add(Action.PUBLISH)  # The others need not wait for this rank's own copy.
        plan.copy(incoming(host.rank), transfers.own)
    host.sync()
    for source, slot in transfers.taken:
        plan.copy(incoming(source), host.staged(source, incoming(source), slot))


def pull_from_sources(host: Host, transfers: Transfers) -> None:
    """Stage only each payload's address, and have the kernel copy it to its destination."""
    plan = host.plan

    def address(space: Space, owner: int, slot: int) -> Region:
        return NOTHING.kept_in(space, owner, NOTE_BYTES + slot * _ADDRESS_BYTES)

    with plan.only(When.FIRST):
        for dest, slot in transfers.given:
            plan.add(Action.EXPOSE, address(Space.OWN_STAGE, 0, slot), outgoing(dest))
        host.sync()
    for source, slot in transfers.taken:
        plan.add(Action.PULL, incoming(source), address(Space.STAGE, source, slot))
    if transfers.own is not None:
        plan.copy(incoming(host.rank), transfers.own)
    host.finish_reading()
