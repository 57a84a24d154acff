"""What can go wrong with a checkpoint."""

from aiocomm.errors import AiocommError


class CheckpointError(AiocommError, OSError):
    """A checkpoint cannot be written or loaded, or its directory cannot be used."""


class DamagedError(Exception):
    """The file is not what was written."""
