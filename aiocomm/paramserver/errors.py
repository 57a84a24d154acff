"""The parameter server's own errors."""

from aiocomm.errors import AiocommError, StateError


class UninitializedError(StateError):
    """No trainer has called `finish_init` yet."""


class AlreadyInitializedError(StateError):
    """A trainer has called `finish_init` already."""


class CheckpointError(AiocommError, OSError):
    """A checkpoint cannot be written or loaded, or its directory cannot be used."""
