"""How a running job takes in new ranks.

A *newcomer* holds an invitation, and knocks at every *member* that it names. It then waits there,
in `../entrance/`, until the members call `grow`.

- `invitation.py` is that text, and `joining.py` is what a newcomer does with it.
- `replacing.py` is how a rank that the launcher has restarted finds the members without one.
- `admission.py` is `grow`: the members choose newcomers, and connect a communicator with them.
"""
