"""Plans that pass records: the opening of a collective that moves data, and tiny inputs to reduce.

An opening takes each payload's envelope to the ranks that need it. A small payload *rides* with its
envelope, and then the collective has no second phase.
"""

from __future__ import annotations

from aiocomm._fast import ENVELOPE_BYTES, Space
from aiocomm.collectives.algorithms import model
from aiocomm.collectives.algorithms.candidates import FEW, Site
from aiocomm.collectives.algorithms.model import Cost
from aiocomm.collectives.algorithms.placement import parties
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import INPUT, Region
from aiocomm.collectives.algorithms.routing import Traffic, route
from aiocomm.collectives.algorithms.trees import WIDE

_LEAST_RIDING_BYTES = 128
_RECORD_BYTES = 64 << 10
_FORWARDED_BYTES = 32 << 10
"""Above this, passing a record on costs more than a second phase that sends it directly."""
_BUNDLE_BYTES = 256 << 10
"""What rides is limited so that the records of one message have about this much at most."""
_GATHERED_BYTES = 1 << 20
_MOST_ROUNDS = 5
"""Between groups. With a direct exchange after them, that makes three round trips."""


def plan_opening(site: Site, name: str, root: int) -> Plan:
    plan, size = Plan(site.rank), site.size
    groups = _groups_for_alltoall(site) if name == "alltoall" else _groups(site)
    radix = _radix(site, len(groups))
    if name == "broadcast":
        riding = _RECORD_BYTES
    elif len(groups) == size <= FEW:
        radix, riding = FEW, _RECORD_BYTES
    else:
        bundled = (size - 1) * (max(map(len, groups)) if name == "alltoall" else 1)
        riding = min(_FORWARDED_BYTES, _BUNDLE_BYTES // bundled)
    plan.riding_bytes, plan.records = max(_LEAST_RIDING_BYTES, riding - ENVELOPE_BYTES), size
    route(plan, groups, radix, Traffic(site.rank, size, *parties(name, root, size)))
    return plan


def can_gather(site: Site, nbytes: int) -> bool:
    return nbytes * site.size <= _GATHERED_BYTES


def gather_inputs(site: Site, plan: Plan) -> list[Region]:
    """Pass every rank's whole input to all, as records."""
    groups, everyone = _groups(site), range(site.size)
    plan.riding_bytes, plan.records = plan.slice_bytes, site.size
    route(plan, groups, _radix(site, len(groups)), Traffic(site.rank, site.size, everyone, None))
    return [INPUT if rank == site.rank else Region(Space.RECORD, rank) for rank in everyone]


def gathering_cost(site: Site, nbytes: int) -> Cost:
    """Return the cost of `gather_inputs`, and of reducing them."""
    groups, gathered = _groups(site), (site.size - 1) * nbytes
    up = model.flat_tree(max(map(len, groups)), WIDE, 0, 1)
    within = Cost(2 * up.rounds, 2 * up.messages, up.messages * gathered, site.size * nbytes)
    between = model.bruck(len(groups), _radix(site, len(groups)))._replace(nbytes=gathered)
    return model.total(between, within if site.medium is model.LOOPBACK else within.nearby())


def _groups(site: Site) -> list[list[int]]:
    """The same for every root, so that few connections are used, and each in both directions.

    The ranks of a lone machine form two groups, which can work at the same time.
    """
    first, *others = machines = site.placement.machines
    half = (site.size + 1) // 2
    return machines if others or site.size == 1 else [first[:half], first[half:]]


def _groups_for_alltoall(site: Site) -> list[list[int]]:
    """A group's first rank carries the records of all its ranks for all, so groups stay small."""
    if site.size <= FEW and site.medium is model.NETWORK:
        return [[rank] for rank in range(site.size)]
    return [ranks[at : at + WIDE] for ranks in _groups(site) for at in range(0, len(ranks), WIDE)]


def _radix(site: Site, groups: int) -> int:
    least = next(radix for radix in range(2, groups + 2) if radix**_MOST_ROUNDS >= groups)
    radixes = range(least, max(least, FEW) + 1)
    return min(radixes, key=lambda radix: site.medium.seconds(model.bruck(groups, radix)))
