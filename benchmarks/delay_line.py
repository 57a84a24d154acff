"""Two network namespaces, joined by a link that holds every packet back for a fixed time.

Not every kernel has netem, so a small program carries the packets between two TUN devices.
"""

from __future__ import annotations

import contextlib
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DEVICE = "line"
# Large packets keep the carrying program from being what limits the rate.
_LINK_SETTINGS = "mtu 65000 txqueuelen 4096"


class UnavailableError(Exception):
    """This user or this machine cannot make the link."""


class Host(NamedTuple):
    namespace: str
    address: str

    def command(self, *program: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *program]


def _ip(command: str) -> None:
    try:
        subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise UnavailableError("there is no ip command") from None
    except subprocess.CalledProcessError as error:
        raise UnavailableError(error.stderr.strip()) from None


@contextlib.contextmanager
def delayed_hosts(round_trip_seconds: float) -> Iterator[list[Host]]:
    hosts = [Host(f"aiocomm-{secrets.token_hex(4)}", f"10.78.0.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        for namespace, address in hosts:
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns delete {namespace}")
            _ip(f"-n {namespace} tuntap add dev {_DEVICE} mode tun")
            _ip(f"-n {namespace} address add {address}/24 dev {_DEVICE}")
            _ip(f"-n {namespace} link set {_DEVICE} {_LINK_SETTINGS} up")
            _ip(f"-n {namespace} link set lo up")
        program = f"{stack.enter_context(tempfile.TemporaryDirectory())}/delay_line"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-pthread", source, "-o", program], check=True)
        nanoseconds = round(round_trip_seconds / 2 * 1e9)
        files = [f"/run/netns/{host.namespace}" for host in hosts]
        command = [program, str(nanoseconds), _DEVICE, *files]
        # It ends when its standard input closes, so it cannot outlive this process.
        carrier = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(carrier)
        if not (carrier.stdout and carrier.stdout.readline()):
            raise UnavailableError("the TUN devices cannot be opened")
        yield hosts
