"""Spreading calls over processes: `Client`, `Pool` and `Executor`.

- `client.py` calls servers that run elsewhere, which `servers.py` keeps connected.
- `pool.py` and `executor.py` are two faces of `supervisor.py`, which starts and replaces processes.
- `balancer.py` decides which `member.py` gets each of the `calls.py`.
- `child.py` and `runner.py` are what a process runs, and `protocol.py` is what passes between them.
- `values/` turns functions, arguments, results and exceptions into messages.
"""
