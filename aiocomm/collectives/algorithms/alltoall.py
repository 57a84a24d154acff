"""Direct exchange, which moves the large payloads of alltoall, gather and scatter."""

from __future__ import annotations

from collections.abc import Container

from aiocomm.collectives.algorithms.regions import incoming, outgoing
from aiocomm.collectives.algorithms.team import Team


def direct_exchange(everyone: Team, sources: Container[int], dests: Container[int]) -> None:
    """Each of `sources` sends each of `dests` its payload. Those that rode send nothing."""
    plan, rank = everyone.plan, everyone.rank
    # Sends come first: in place, a receive would overwrite what has yet to be sent.
    for dest in everyone.others:
        if rank in sources and dest in dests:
            plan.send(outgoing(dest), dest)
    for source in reversed(everyone.others):
        if source in sources and rank in dests:
            plan.recv(incoming(source), source)
    if rank in sources and rank in dests:
        plan.copy(incoming(rank), outgoing(rank))
    plan.wait()
