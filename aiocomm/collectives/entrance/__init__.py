"""Where a newcomer waits until the members of a job call `grow`.

- `line.py` is the connection on which it waits.
- `door.py` is a member's side of those connections.
"""
