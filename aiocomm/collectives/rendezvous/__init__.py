"""How the ranks of a job find each other.

Each rank sends its address record to the rendezvous server, and receives the records of all ranks
in return. The server is not needed after that.

- `environment.py` finds out which launcher started this process, and which rank it is.
- `launchers/` locates or starts the server with each launcher's help.
- `server.py` and `client.py` are the two sides of the exchange, and `records.py` has what they
  exchange.
- `vacancies.py` tells a failed rank's replacement where the job is.
- `hosting.py` starts a server, as `unique_id` does. `security.py` says what guards it.
"""
