"""Listing the candidates for a call, and running one that selection would not have chosen."""

from __future__ import annotations

from aiocomm.collectives.algorithms.candidates import Candidate
from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.selection import Planner
from tests.collectives.virtual.calls import Call, World


class Insisting(Planner):
    """Chooses the candidate called `wanted`, wherever there is one."""

    def __init__(self, wanted: str, rank: int, placement: Placement, reproducible: bool) -> None:
        super().__init__(rank, placement, reproducible)
        self._wanted = wanted

    def choose(self, candidates: list[Candidate]) -> Candidate:
        return super().choose([c for c in candidates if c.name == self._wanted] or candidates)


def candidates(world: World, call: Call) -> list[Candidate]:
    """Return those that the engine is offered for `call`, with the one that it gets first."""
    planner = Planner(0, world.placement(), world.reproducible)
    found = planner.candidates(call.name, call.root, call.planned(world.size), call.is_half)
    chosen = planner.choose(found)
    return [chosen, *(other for other in found if other is not chosen)]
