"""`init` and `join`: the communicator of the job that launched or has invited this process."""

from __future__ import annotations

import functools
from typing import Unpack

from aiocomm.collectives.communicator import Communicator
from aiocomm.collectives.growth.invitation import Invitation
from aiocomm.collectives.growth.joining import Joining
from aiocomm.collectives.growth.replacing import replace
from aiocomm.collectives.rendezvous.environment import find_launch, take_replacement_mark
from aiocomm.keywords import WorkerOptions


def init(**options: Unpack[WorkerOptions]) -> Communicator:
    """Make the communicator of the job that launched this process.

    The rank and world size come from the environment variables of `aiocomm run`, torchrun,
    mpiexec or srun. Without a launcher, the communicator has a single rank. If `AIOCOMM_ADDRESS`
    is set, the ranks find each other there instead of through their launcher.

    Every rank must call `init` the same number of times. In a process that `aiocomm run` has
    started in a failed rank's place, the first call joins the running job, as `join` does.

    Example:
        ```python
        async with aiocomm.init() as comm:
            total = await comm.allreduce(comm.rank)
        ```

    Args:
        **options: The options of the communicator's `Worker`.

    Returns:
        A communicator that is not connected yet. Entering it with `async with` connects it.

    Raises:
        ConfigError: An option or a launcher's variable is missing or bad, or the variables show
            several ranks under a launcher that aiocomm does not know.
    """
    launch = find_launch()
    comm = Communicator(launch.rank, launch.world_size, launch.address, **options)
    comm._locate_server = launch.make_locator()
    if comm._server is not None and take_replacement_mark():
        place = launch.rank, launch.world_size
        comm._join_job = functools.partial(replace, comm, comm._server, *place)
    return comm


def join(invitation: str, **options: Unpack[WorkerOptions]) -> Communicator:
    """Make the communicator with which this process joins a running job.

    Entering it waits until the job's ranks call `grow`, for at most `timeout`. Its `rank` and
    `world_size` are known from then on. Entering raises `PeerFailedError` if no rank that the
    invitation names is in the job any more, `AuthenticationError` if they refuse its token or this
    side's certificate, and `TimeoutError` if they have not admitted it in time.

    Example:
        ```py
        async with aiocomm.join(os.environ["INVITATION"]) as comm:
            weights = await comm.broadcast(None, root=0)
        ```

    Args:
        invitation: The `Communicator.invitation` of any of the job's ranks.
        **options: The options of the communicator's `Worker`. The invitation brings the `token`.
            If the job uses `tls` or `reproducible`, pass those here too.

    Returns:
        A communicator that is not connected yet. Entering it with `async with` connects it.

    Raises:
        ConfigError: The text is not a whole invitation, or an option is bad.
    """
    parsed = Invitation.parse(invitation)
    options.setdefault("token", parsed.token)
    comm = Communicator(0, 1, **options)
    comm._world_size = 0

    async def join_job() -> bool:
        await Joining(comm, parsed.key, parsed.addresses).run()
        return True

    comm._join_job = join_job
    return comm
