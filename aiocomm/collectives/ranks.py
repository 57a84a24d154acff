"""Checking rank numbers, and listing them in error messages."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from aiocomm.errors import ConfigError

MAX_WORLD_SIZE = 1 << 20

_MOST_LISTED = 16
_NEWCOMER_BIT = 1 << 62


def newcomer_number(uid: int) -> int:
    """A newcomer's number in the job comes from its worker's uid, so nobody has to assign it."""
    return _NEWCOMER_BIT | uid % _NEWCOMER_BIT


def is_newcomer(member: int) -> bool:
    return _NEWCOMER_BIT <= member < 2 * _NEWCOMER_BIT


def name_member(member: int) -> str:
    """Name a rank of the job, where no communicator's numbers apply."""
    return f"the joined rank {member % (1 << 24):06x}" if is_newcomer(member) else f"rank {member}"


def check_place(rank: int, world_size: int) -> tuple[int, int]:
    """Return both as plain integers, or raise `ConfigError` if no job has such a rank."""
    rank, world_size = operator.index(rank), operator.index(world_size)
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise ConfigError(f"world_size must be from 1 to {MAX_WORLD_SIZE}, not {world_size}")
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    return rank, world_size


def list_ranks(ranks: Iterable[int]) -> str:
    """Return text such as `rank 3` or `ranks 1, 2, 5`. A long list is cut short."""
    names = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"rank{'s' * (len(names) != 1)} {', '.join(names[:_MOST_LISTED])}{more}"
