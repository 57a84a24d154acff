"""How collectives move and reduce their data.

An algorithm moves nothing itself. It writes one rank's steps into a `Plan` (`plan.py`), once for
each kind of call, and the engine runs those steps for every such call.

- `selection.py` picks the algorithm, from the `placement.py` of the ranks and the `model.py` of
  what each would cost. Start there. If all ranks share memory, `host_selection.py` picks it.
- `allreduce.py`, `reduce_scatter.py`, `scan.py`, `allgather.py`, `alltoall.py` and `trees.py` are
  the algorithms that send messages. They see only a `Team` or a `Tree` of ranks.
- `routing.py` passes small payloads of any size and kind to the ranks that need them.
- `host.py` has the algorithms for the ranks that share a segment of memory.

Every algorithm must make each rank hear, directly or not, from every other before it ends. That is
what checks the ranks' signatures. Every rank must also choose alike, so a change here needs a new
`COLLECTIVES_VERSION`.
"""
