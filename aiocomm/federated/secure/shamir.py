"""Shamir's secret sharing, for secrets of 32 bytes. The holder of rank r has the point r + 1."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence

SECRET_BYTES = 32
SHARE_BYTES = 33

_PRIME = 2**256 + 297  # the first one above every secret


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """Return a share for each holder. Fewer than `threshold` of them say nothing of the secret."""
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % _PRIME
        shares[holder] = value.to_bytes(SHARE_BYTES)
    return shares


def combine(shares: Mapping[int, Sequence[bytes]]) -> list[bytes]:
    """Restore several secrets, given each holder's share of every one of them."""
    points = [holder + 1 for holder in shares]
    factors = [
        math.prod(other for other in points if other != point)
        * pow(math.prod(other - point for other in points if other != point), -1, _PRIME)
        % _PRIME
        for point in points
    ]
    totals = (
        sum(factor * int.from_bytes(share) for factor, share in zip(factors, column, strict=True))
        for column in zip(*shares.values(), strict=True)
    )
    return [(total % _PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:] for total in totals]
