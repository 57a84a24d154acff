"""Which provider the `fabric` option leads to, and why the others are not used."""

from __future__ import annotations

from aiocomm.config import Options
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.fabric import library

HARDWARE = ("efa", "cxi", "verbs;ofi_rxm")
"""What `"auto"` tries, in order."""

USED = "used"

_UNFIT = "it has no reliable datagram endpoints with RMA, in modes that aiocomm supports"
_NOT_IN_CLEAR = 'a fabric is not encrypted, so with tls only a named one is used, and not "auto"'


def choose(options: Options) -> str:
    """Return the provider's full name, or raise `UnavailableError`. The option must not be off."""
    if options.fabric != "auto":
        if full_name := _fits(options.fabric):
            return full_name
        usable = ", ".join(name for name in found() if _fits(name) == name) or "none"
        raise UnavailableError(
            f"libfabric {library.version()} has no usable provider {options.fabric!r} on this "
            f"machine; the usable ones are: {usable}"
        )
    if options.tls is not None:
        raise UnavailableError(_NOT_IN_CLEAR)
    for name in HARDWARE:
        if _fits(name):
            return name
    raise UnavailableError(f"libfabric finds no hardware provider ({', '.join(HARDWARE)})")


def found() -> list[str]:
    with library.everything() as infos:
        return list(dict.fromkeys(info.fabric_attr[0].prov_name.decode() for info in infos))


def explain(options: Options) -> dict[str, str]:
    """Say of each provider whether a worker with `options` uses it, and if not, why."""
    try:
        chosen = None if options.fabric == "off" else choose(options)
    except UnavailableError:
        chosen = None

    def verdict(name: str) -> str:
        if name == chosen:
            return USED
        if _fits(name) != name:
            return f"not usable: {_UNFIT}"
        if options.fabric != "auto":
            return f"usable, but fabric is {options.fabric!r}"
        if name not in HARDWARE:
            return 'usable by name; "auto" takes only hardware'
        return f"usable, but {chosen} comes first" if chosen else f"usable, but {_NOT_IN_CLEAR}"

    return {name: verdict(name) for name in found()}


def _fits(name: str) -> str | None:
    """libfabric completes a name: it turns `verbs` into `verbs;ofi_rxm`."""
    with library.fitting(name) as infos:
        return infos[0].fabric_attr[0].prov_name.decode() if infos else None
