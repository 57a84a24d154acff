"""How a running job takes in new ranks.

A *newcomer* holds an invitation, and knocks at every *member* that it names. It then waits there
until the members call `grow`.

- `invitation.py` is that text. `line.py` is the connection on which a newcomer waits.
- `door.py` is a member's side of those connections, and `joining.py` the newcomer's.
- `admission.py` is `grow`: the members choose newcomers, and connect a communicator with them.
- `verdict.py` is the members' agreement on whether that communicator counts.
"""
