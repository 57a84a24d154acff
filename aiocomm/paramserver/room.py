"""Refuses what would not fit. The kernel would grant the memory, and then kill the server."""

from aiocomm._system.linux.memory_room import free_memory
from aiocomm.units import format_size

_LEAST_CHECKED_BYTES = 16 << 20


def check_room(nbytes: int, what: str, advice: str) -> None:
    if nbytes >= _LEAST_CHECKED_BYTES and nbytes > (free := free_memory()):
        raise MemoryError(
            f"{what} needs {format_size(nbytes)}, and it has {format_size(max(free, 0))} free; "
            f"{advice}"
        )
