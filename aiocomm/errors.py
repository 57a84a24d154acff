"""Every error that aiocomm raises itself. Deadlines raise the built-in `TimeoutError`."""

from __future__ import annotations


class AiocommError(Exception):
    """The base of all aiocomm's errors."""


class ConfigError(AiocommError, ValueError):
    """An option, address or launcher variable is unknown or has a bad value."""


class StateError(AiocommError, RuntimeError):
    """The call is not valid now, on this thread or in this process."""


class NotSupportedError(AiocommError, NotImplementedError):
    """This worker, its peer or their transport lacks the capability."""


class WouldBlockError(AiocommError, BlockingIOError):
    """A `_nowait` call could not finish at once, and did nothing."""


class TruncatedError(AiocommError, ValueError):
    """The buffer is too small for the message, which stays queued.

    Args:
        message: The error's text.
        nbytes: The size that the buffer would need.

    Attributes:
        nbytes: The size of the message in bytes.
    """

    def __init__(self, message: str, nbytes: int = 0) -> None:
        super().__init__(message)
        self.nbytes = nbytes


class LimitError(AiocommError, ValueError):
    """A documented limit was exceeded, such as `max_message_bytes`."""


class DiscardedError(AiocommError, RuntimeError):
    """The operation was still queued when its endpoint was discarded. Nothing of it was sent."""


class AccessError(AiocommError, ValueError):
    """An access to remote memory was refused because of its key, offset, alignment or writing."""


class RemoteError(AiocommError, RuntimeError):
    """Code in another process raised an exception.

    Args:
        message: The error's text.
        type_name: The name of the remote exception's class.
        traceback: The remote traceback.
        rank: The rank of the process.

    Attributes:
        type_name: The name of the remote exception's class.
        traceback: The remote traceback, as text.
        rank: The rank of the process if the error comes from `spawn`, and otherwise None.
    """

    _text: str = ""  # The engine sets this to the remote exception's own message.

    def __init__(
        self, message: str, type_name: str = "", traceback: str = "", rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.type_name = type_name
        self.traceback = traceback


class MismatchError(AiocommError, ValueError):
    """Two sides disagree: a buffer with its message, or ranks about a collective."""


class AbortedError(AiocommError, RuntimeError):
    """The communicator's collectives were aborted."""


class EndpointClosedError(AiocommError, ConnectionError):
    """One of the two sides closed the endpoint on purpose."""

    _is_unrun: bool = False  # `unrun_call` sets it.


def unrun_call(message: str) -> EndpointClosedError:
    """Make the error of a call that a closing peer is known not to have run."""
    error = EndpointClosedError(message)
    error._is_unrun = True
    return error


class PeerFailedError(AiocommError, ConnectionError):
    """The peer died, aborted or could not be reached.

    Args:
        message: The error's text.
        rank: The peer's rank.

    Attributes:
        rank: The peer's rank in a communicator, and otherwise None.
    """

    _reason: str = ""  # Why the peer failed, without its name. `peer_failure` sets it.

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def peer_failure(peer: str, reason: str, rank: int | None) -> PeerFailedError:
    """Make the error for a lost peer, so that it can be restated with another name for the peer."""
    error = PeerFailedError(f"{peer} failed: {reason}", rank)
    error._reason = reason
    return error


class ProtocolError(AiocommError, ConnectionError):
    """The peer sent something that is not aiocomm's wire protocol."""


class AuthenticationError(AiocommError, ConnectionError):
    """One side did not prove that it holds the token, or a certificate that the other trusts."""
