"""What became of each message of one connection, in a file that outlives both of its ends."""

import enum

import numpy as np

MOST_MESSAGES = 600


class Fate(enum.IntEnum):
    """As far as the sender knows."""

    UNSENT = 0
    UNKNOWN = 1
    WITHDRAWN = 2
    LEFT = 3
    DELIVERED = 4


_SIDE = np.dtype(
    [
        ("process", "i4"),
        ("uses_shm", "?"),
        ("broke_it", "?"),
        ("saw_failure", "?"),
        ("read_all", "?"),
        ("sent", "u1", MOST_MESSAGES),
        ("received", "u1", MOST_MESSAGES),
    ]
)


def create(path, dialler, listener):
    sides = np.memmap(path, _SIDE, "w+", shape=2).view(np.ndarray)
    sides["process"] = dialler, listener
    return sides


def load(path):
    return np.memmap(path, _SIDE, "r+").view(np.ndarray)


def describe(sides):
    flags = [name for name in _SIDE.names if _SIDE[name].kind == "b"]
    return [(int(side["process"]), *filter(side.__getitem__, flags)) for side in sides]


def audit(sides, killed):
    """Yield each broken promise."""
    is_broken = sides["broke_it"].any() or not killed.isdisjoint(sides["process"].tolist())
    if sides["saw_failure"].any() and not is_broken:
        yield "it failed for no reason"
    for sender, receiver in (sides, sides[::-1]):
        fates, copies = sender["sent"], receiver["received"]
        # Only TCP can lose what has left its sender, and only if the connection is broken.
        safe = Fate.DELIVERED if is_broken and not sender["uses_shm"] else Fate.LEFT
        findings = {
            "arrived twice": copies > 1,
            "arrived, though withdrawn or never sent": (copies > 0)
            & np.isin(fates, [Fate.UNSENT, Fate.WITHDRAWN]),
            "were lost": (copies == 0) & (fates >= safe) & receiver["read_all"],
        }
        for what, which in findings.items():
            if which.any():
                numbers = np.flatnonzero(which).tolist()
                yield f"messages {numbers} from process {sender['process']} {what}"
