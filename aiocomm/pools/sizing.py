"""How many processes a pool has, and how many threads each may use."""

from __future__ import annotations

import math
import operator
import os

from aiocomm._system.linux.cpu_quota import quota_in_cores
from aiocomm._system.linux.hardware import usable_cores
from aiocomm.errors import ConfigError

MOST_PROCESSES = 4096

_OPENMP = "OMP_NUM_THREADS"
_THREAD_VARIABLES = (
    _OPENMP,
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def available_cores() -> int:
    """Count the cores that this process may use, within its affinity and its groups' quota."""
    return math.ceil(min(usable_cores(), quota_in_cores()))


def read_size(name: str, size: int | None) -> int:
    return available_cores() if size is None else read_count(name, size, MOST_PROCESSES)


def read_count(name: str, value: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ConfigError(f"{name} must be greater than 0, not {value}")
    if value > most:
        raise ConfigError(f"{name} must be at most {most}, not {value}")
    return operator.index(value)


def thread_limits(size: int, threads: int | None = None) -> dict[str, str]:
    """Return the variables that give each of `size` processes `threads`.

    By default they share the cores, and the variables that the user has set are left alone.
    """
    if threads is not None:
        return dict.fromkeys(_THREAD_VARIABLES, str(threads))
    share = os.environ.get(_OPENMP, "").partition(",")[0].strip()
    share = share or str(max(1, available_cores() // size))
    return {name: share for name in _THREAD_VARIABLES if not os.environ.get(name, "").strip()}
