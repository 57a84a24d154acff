"""Secure aggregation, after Bonawitz et al. (2017). docs/internals/federated.md specifies it.

The modules that load `cryptography` are imported only when it is turned on.
"""
