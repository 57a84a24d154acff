"""A communicator's ranks, and the job's connections that reach them.

Here a `rank` is a rank of the communicator, and a `member` is a rank of the job.
"""

from __future__ import annotations

from aiocomm.collectives.job import Job
from aiocomm.collectives.ranks import is_newcomer
from aiocomm.core.worker import Endpoint
from aiocomm.errors import EndpointClosedError, PeerFailedError, peer_failure


class Peers:
    """Translates between a communicator's ranks and its job's."""

    def __init__(self, job: Job, members: list[int], first_contexts: list[int]) -> None:
        self.members = members
        """The member that each rank is."""
        self.ranks = {member: rank for rank, member in enumerate(members)}
        self.rank = self.ranks[job.rank]
        self.size = len(members)
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        steps = [sign << bit for bit in range((self.size - 1).bit_length()) for sign in (1, -1)]
        self.neighbours = sorted({(self.rank + step) % self.size for step in steps})
        """The ranks at distances that are powers of two, which are connected from the start."""
        self.departed: set[int] = set()
        """The ranks that have closed the communicator."""
        self._job = job
        self._first_contexts = first_contexts

    def first_context(self, rank: int) -> int:
        return self._first_contexts[rank]

    def mark_departed(self, rank: int) -> None:
        self.departed.add(rank)

    def endpoint(self, rank: int) -> Endpoint:
        """Return the connection to `rank`, and start making it if there is none."""
        member = self.members[rank]
        if rank in self.departed and member not in self._job.endpoints:
            # Dialling would be refused, and the refusal would be mistaken for a failure.
            return self._job.failed_endpoint(member, self.departure_error(rank))
        return self._job.endpoint(member)

    def route(self, rank: int) -> tuple[Endpoint, int]:
        """Return the connection to `rank`, and the first of the contexts in which it receives."""
        return self.endpoint(rank), self._first_contexts[rank]

    def connected(self) -> list[int]:
        """Return the other ranks to which a connection is open or being made."""
        endpoints = self._job.endpoints
        return [
            rank
            for rank in self.others
            if (endpoint := endpoints.get(self.members[rank])) and not endpoint.closed
        ]

    def name(self, rank: int) -> str:
        member = self.members[rank]
        if member == rank or is_newcomer(member):
            return f"rank {rank}"
        return f"rank {rank} (the job's rank {member})"

    def departure_error(self, rank: int) -> EndpointClosedError:
        return EndpointClosedError(f"{self.name(rank)} has closed the communicator")

    def renumber(self, error: BaseException) -> BaseException:
        """Restate a connection's failure, which names a member, in this communicator's ranks."""
        if isinstance(error, PeerFailedError) and error._reason and error.rank in self.ranks:
            rank = self.ranks[error.rank]
            return peer_failure(self.name(rank), error._reason, rank)
        return error
