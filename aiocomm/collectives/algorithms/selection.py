"""Which algorithm each collective uses.

All ranks must make the same choice, so it rests only on what they all know: the call's signature,
the size of its data, and their placement. `ways_to_move.py` and `ways_to_reduce.py` list the
algorithms that keep the promises about bits, and the one that should be fastest is chosen.
"""

from __future__ import annotations

from aiocomm._fast import Phase
from aiocomm.collectives.algorithms import opening, ways_to_move, ways_to_reduce
from aiocomm.collectives.algorithms.candidates import Candidate, Site
from aiocomm.collectives.algorithms.host_selection import HostPlanner
from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.plan import Plan


class Planner:
    """Writes this rank's plans. The engine calls it once for each kind of call."""

    def __init__(self, rank: int, placement: Placement, reproducible: bool) -> None:
        self.site = Site(rank, placement)
        self._reproducible = reproducible

    def __call__(self, name: str, root: int, nbytes: int, phase: int, is_half: bool) -> Plan:
        """Plan one phase of a collective of up to `nbytes`, or for reduce_scatter, of each part."""
        site, placement = self.site, self.site.placement
        if site.size > 1 and len(placement.hosts) == 1:
            on_host = HostPlanner(site.rank, site.size, placement.is_crowded)
            return on_host(name, root, nbytes, Phase(phase), is_half)
        if phase == Phase.OPENING:
            return opening.plan_opening(site, name, root)
        chosen = self.choose(self.candidates(name, root, nbytes, is_half))
        plan = Plan(site.rank, *chosen.slicing)
        chosen.write(plan)
        return plan

    def choose(self, candidates: list[Candidate]) -> Candidate:
        return min(candidates, key=lambda candidate: self.site.medium.seconds(candidate.cost))

    def candidates(self, name: str, root: int, nbytes: int, is_half: bool) -> list[Candidate]:
        site, in_order = self.site, is_half or self._reproducible
        match name:
            case "allreduce":
                found = ways_to_reduce.allreduce(site, nbytes, in_order)
            case "reduce":
                found = ways_to_reduce.reduce(site, nbytes, in_order, root)
            case "reduce_scatter":
                found = ways_to_reduce.reduce_scatter(site, nbytes, in_order)
            case "scan":
                found = ways_to_reduce.scan(site, nbytes, in_order, is_half)
            case "broadcast":
                found = ways_to_move.broadcast(site, nbytes, root)
            case "allgather":
                found = ways_to_move.allgather(site, nbytes)
            case _:
                found = ways_to_move.exchange(site, nbytes, name, root)
        return list(found)
