"""Communicators: groups of ranks that run collectives together, and can survive a failure.

The public class is in `communicator.py`, and `init` is in `startup.py`. The class inherits its
messages and collectives from the engine, their fallbacks from `slow_paths.py`, and its start and
end from `lifecycle.py`. `mappings.py` reduces mappings, and `on_device.py` handles arrays on a GPU.

- `rendezvous/` is how the ranks find each other, under each launcher.
- `algorithms/` is how a collective moves its data. `algorithms/selection.py` picks the algorithm.
- `job.py` keeps the connections between ranks, and learns from them that a rank has failed.
  `peers.py` and `contexts.py` are one communicator's view of those connections.
- `membership.py` spreads the news of failures and departures within one communicator.
- `supervisor.py` revokes the collectives after a failure, a mismatch, a timeout or an abort.
- `view.py` tells `pending()` and `aiocomm status` what a communicator waits for.
- `recovery/` has the parts that those two use, and the agreement on who goes on after `shrink`.
- `growth/` admits the newcomers that wait in `entrance/`, and `verdict.py` agrees on the result.
"""
