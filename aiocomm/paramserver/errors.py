"""The parameter server's own errors."""

from aiocomm.checkpoints.errors import CheckpointError as CheckpointError
from aiocomm.errors import StateError


class UninitializedError(StateError):
    """A gradient was sent before any trainer had called `finish_init`."""


class AlreadyInitializedError(StateError):
    """`init_param` or `finish_init` was called after a trainer's `finish_init`."""
