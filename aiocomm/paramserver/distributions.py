"""First values that the servers draw themselves, so that no process need hold a whole table."""

from __future__ import annotations

import abc
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiocomm._kernels.optimizer import PARAMETER_DTYPES
from aiocomm.arrays import dtype_of_torch
from aiocomm.errors import ConfigError

# Each run of this many elements has a generator of its own. Changing it would change the values.
_BLOCK = 1 << 16
_MAX_BYTES = 1 << 60
# NumPy's normal variates are made from 53-bit numbers, and so stay well within this many sigmas.
_WIDEST_NORMAL = 16


class Distribution(abc.ABC):
    """A parameter's shape and dtype, and a rule that gives the first value of each element."""

    shape: Any
    dtype: Any

    def __post_init__(self) -> None:
        # Convert to plain Python values, since the settings go into messages.
        for name, value in vars(self).items():
            object.__setattr__(self, name, _READERS.get(name, _read_number)(name, value))
        if math.prod(filter(None, self.shape)) * np.dtype(self.dtype).itemsize > _MAX_BYTES:
            raise ConfigError(f"the shape {self.shape} is too large for any set of servers")

    def describe(self) -> dict[str, Any]:
        """Describe the distribution as it is sent to a server.

        Returns:
            Its settings, and the name of its class under the key `"kind"`.
        """
        return {"kind": type(self).__name__, **vars(self)}

    @abc.abstractmethod
    def _fill(self, start: int, out: NDArray[Any]) -> None:
        """Write the elements from `start` on, counted in C order, to the flat array `out`."""


class _Random(Distribution):
    seed: int

    def _check_range(self, reach: float) -> None:
        if np.dtype(self.dtype).kind != "f":
            raise ConfigError(
                f"{type(self).__name__} draws float32 or float64, not {self.dtype}; "
                "for integers, use Zeros or an array"
            )
        if not reach <= float(np.finfo(self.dtype).max):
            raise ConfigError(f"the values of {self} would not fit in {self.dtype}")

    def _fill(self, start: int, out: NDArray[Any]) -> None:
        stop = start + len(out)
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            seeds = np.random.SeedSequence(self.seed, spawn_key=(first // _BLOCK,))
            drawn = self._draw(np.random.Generator(np.random.PCG64(seeds)))
            low, high = max(first, start), min(first + _BLOCK, stop)
            out[low - start : high - start] = drawn[low - first : high - first]

    @abc.abstractmethod
    def _draw(self, generator: np.random.Generator) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Zeros(Distribution):
    """First values that are all zero, for `init_param`.

    Args:
        shape: The parameter's shape.
        dtype: Its dtype, which is float32, float64, int32, uint32, int64 or uint64.

    Raises:
        ConfigError: The shape or the dtype is not one that a parameter can have.
    """

    shape: SupportsIndex | Iterable[SupportsIndex]
    _: KW_ONLY
    dtype: DTypeLike = "float32"

    def _fill(self, start: int, out: NDArray[Any]) -> None:
        out.fill(0)


@dataclass(frozen=True)
class Normal(_Random):
    """First values from a normal distribution, for `init_param`.

    Args:
        shape: The parameter's shape.
        mean: The mean of the values.
        std: Their standard deviation.
        seed: A whole number from 0. Equal arguments give equal values, for any number of servers,
            so give each parameter a seed of its own.
        dtype: The parameter's dtype, which is float32 or float64.

    Raises:
        ConfigError: An argument is out of its range.
    """

    shape: SupportsIndex | Iterable[SupportsIndex]
    mean: float = 0
    std: float = 1
    _: KW_ONLY
    seed: int = 0
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise ConfigError(f"std must not be negative, as {self.std} is")
        self._check_range(abs(self.mean) + _WIDEST_NORMAL * self.std)

    def _draw(self, generator: np.random.Generator) -> NDArray[Any]:
        # In two steps, because some processors would fuse `normal`'s and round differently.
        return generator.standard_normal(_BLOCK) * self.std + self.mean


@dataclass(frozen=True)
class Uniform(_Random):
    """First values that are spread evenly from `low` up to `high`, for `init_param`.

    Args:
        shape: The parameter's shape.
        low: The least value.
        high: The bound that the values stay below, unless it equals `low`.
        seed: A whole number from 0. Equal arguments give equal values, for any number of servers,
            so give each parameter a seed of its own.
        dtype: The parameter's dtype, which is float32 or float64.

    Raises:
        ConfigError: An argument is out of its range.
    """

    shape: SupportsIndex | Iterable[SupportsIndex]
    low: float = 0
    high: float = 1
    _: KW_ONLY
    seed: int = 0
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise ConfigError(f"low must not be above high, as {self.low} is above {self.high}")
        self._check_range(max(-self.low, self.high, self.high - self.low))

    def _draw(self, generator: np.random.Generator) -> NDArray[Any]:
        drawn = (generator.random(_BLOCK) * (self.high - self.low) + self.low).astype(self.dtype)
        # Rounding must not take a value out of the interval.
        least, most = np.array([self.low, self.high], self.dtype)
        if float(least) < self.low < self.high:
            least = np.nextafter(least, np.inf)
        if self.low < self.high:
            most = max(least, np.nextafter(most, -np.inf))
        clipped: NDArray[Any] = drawn.clip(least, most)
        return clipped


_KINDS: dict[str, type[Distribution]] = {kind.__name__: kind for kind in (Normal, Uniform, Zeros)}


def build_distribution(description: Mapping[str, Any]) -> Distribution:
    """Make the distribution that `Distribution.describe` described."""
    settings = dict(description)
    return _KINDS[settings.pop("kind")](**settings)


def _read_shape(name: str, value: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        raise ConfigError(f"a shape consists of whole numbers, which {value!r} does not") from None
    if min(shape, default=0) < 0:
        raise ConfigError(f"the shape {shape} has a negative size")
    return shape


def _read_dtype(name: str, value: Any) -> str:
    allowed = [dtype.name for dtype in PARAMETER_DTYPES]
    try:
        if type(value).__module__ == "torch":
            value = dtype_of_torch(value)
        found = np.dtype(value.strip().lower() if isinstance(value, str) else value).name
    except TypeError:
        found = None
    if value is None or found not in allowed:
        raise ConfigError(f"dtype must be one of {', '.join(allowed)}; not {value!r}")
    return str(found)


def _read_seed(name: str, value: Any) -> int:
    if not (isinstance(value, numbers.Integral) and int(value) >= 0):
        raise ConfigError(f"seed must be a whole number from 0, not {value!r}")
    return int(value)


def _read_number(name: str, value: Any) -> object:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ConfigError(f"{name} must be a finite number, not {value!r}")
    return float(value)


_READERS = {"shape": _read_shape, "dtype": _read_dtype, "seed": _read_seed}
