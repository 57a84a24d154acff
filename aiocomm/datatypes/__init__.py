"""The kinds of data that the engine has no form for: classes of Python, of libraries and of users.

Each is a `Kind` (`kind.py`), which turns an instance into simpler data, its *state*, and back.
`registry.py` finds the kind of a class or a name, and loads a library's kinds when one is met.
`registration.py` adds users' classes, and `refusals.py` explains what cannot be sent.

A peer wrote the state that a `decode` gets. So it must not trust that state, or make much more than
the state's size from it. Any exception fails just that receive.
"""
