"""How many parties a secure round needs. The server and each party apply these on their own."""

from __future__ import annotations

from aiocomm.errors import ConfigError

# With two contributors, each could subtract its own input from the result and have the other's.
_FEWEST_EVER = 3


def threshold(world_size: int) -> int:
    """The number of shares that restore a secret. It is a majority, so any two such sets meet."""
    return world_size // 2 + 1


def fewest_contributors(world_size: int) -> int:
    return max(_FEWEST_EVER, threshold(world_size))


def check_switch(secure_aggregation: bool) -> bool:
    """Refuse a value such as None or "no", which leaves it unclear whether data is protected."""
    if not isinstance(secure_aggregation, bool):
        raise ConfigError(f"secure_aggregation must be True or False, not {secure_aggregation!r}")
    return secure_aggregation


def check_sizes(world_size: int, quorum: int | None = None) -> None:
    if world_size < _FEWEST_EVER:
        raise ConfigError(
            f"secure_aggregation needs a world_size of at least {_FEWEST_EVER}, since one of "
            "two parties could work out the other's input"
        )
    if quorum is not None and quorum < fewest_contributors(world_size):
        raise ConfigError(
            f"with secure_aggregation, quorum must be at least {fewest_contributors(world_size)}: "
            f"no party helps with a round of fewer than {_FEWEST_EVER}, or without a majority"
        )
