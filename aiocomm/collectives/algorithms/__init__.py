"""How collectives move and reduce their data.

An algorithm moves nothing itself. It writes one rank's steps into a `Plan` (`plan.py`), once for
each kind of call, and the engine runs those steps for every such call.

- `selection.py` picks the algorithm. Start there. If all ranks share memory, `host_selection.py`
  picks it. Otherwise `ways_to_move.py` and `ways_to_reduce.py` list the `candidates.py` for the
  `placement.py` of the ranks, and `model.py` says what each would cost.
- `allreduce.py`, `reduce_scatter.py`, `scan.py`, `allgather.py`, `alltoall.py`, `trees.py` and
  `double_tree.py` are the algorithms that send messages. They see only a `Team` or a tree of ranks.
- `routing.py` passes small payloads of any size and kind to the ranks that need them, as
  `opening.py` directs.
- `host.py` has the algorithms for the ranks that share a segment of memory.

Every algorithm must make each rank hear, directly or not, from every other before it ends. That is
what checks the ranks' signatures. Every rank must also choose alike, so a change here needs a new
`COLLECTIVES_VERSION`.
"""
