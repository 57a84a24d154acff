"""Links over libfabric, which is loaded only when the `fabric` option asks for it.

- `abi.py` declares the library's structures, and `library.py` loads and calls it.
- `providers.py` finds out which providers can be used, and `opening.py` opens one's endpoint.
- `port.py` is a worker's endpoint with its links, and `leases.py` opens its regions to peers.

The path of a packet is in `aiocomm/_engine/fabric`.
"""
