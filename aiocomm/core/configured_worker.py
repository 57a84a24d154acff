"""The part of a worker that is settled before it starts: its identity, options and transports."""

from __future__ import annotations

import secrets
from typing import Any

from aiocomm._fast import WorkerBase
from aiocomm.config import Options
from aiocomm.core.host_id import read_host_id
from aiocomm.errors import ConfigError, NotSupportedError, StateError
from aiocomm.transports import Transport, UnavailableError
from aiocomm.transports.fabric import providers
from aiocomm.transports.fabric.port import Port
from aiocomm.transports.shm import SharedMemory

_FEATURES = ("use_device_rdma", "sendrecv_in_order_128", "write_in_order_128")


class ConfiguredWorker(WorkerBase):
    """All that connections and handshakes need to know of a `Worker`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._uid = secrets.randbits(64) or 1
        self._host_id: int | None = None
        self._added_transports: list[Transport] = []
        self._fabric: Port | None = None
        self._why_no_fabric = "off"

    @property
    def uid(self) -> int:
        """A random 64-bit number, by which peers can tell a restarted worker from the old one."""
        return self._uid

    @property
    def host_id(self) -> int:
        """The number in the file that the `host_id_file` option names, or 0 if there is none."""
        if self._host_id is None:
            self._host_id = read_host_id(self._options.host_id_file)
        return self._host_id

    @property
    def thread_mode(self) -> str:
        """The `thread_mode` option: `"single"`, `"serialized"` or `"multi"`."""
        return self._options.thread_mode

    def get_option(self, name: str) -> Any:
        """Read an option or a report.

        Args:
            name: The name of an option, or of a report such as `"emulated_read"`.

        Returns:
            The value in effect. A size is in bytes, and a duration is in seconds.

        Raises:
            ConfigError: There is no such option.
        """
        return self._options.get(name)

    def set_option(self, name: str, value: object) -> None:
        """Change an option before the worker starts.

        Args:
            name: The option's name.
            value: Its new value, in any form that the constructor takes.

        Raises:
            ConfigError: The name is unknown or is a report's, or the value is bad.
            StateError: The worker has started.
        """
        self._check_not_started("options")
        self._options = self._options.with_option(name, value)
        self._host_id = None

    def add_transport(self, transport: Transport) -> None:
        """Add a transport, which is tried ahead of shared memory and TCP.

        Call this on both workers before they start. Transports are tried in the order of adding.

        Args:
            transport: An instance of your subclass of `aiocomm.transports.Transport`.

        Raises:
            ConfigError: The worker has a transport with this name already.
            StateError: The worker has started.
        """
        self._check_not_started("transports")
        taken = ["shm", "tcp", "tls", *(each.name for each in self._added_transports)]
        if transport.name in taken or (transport.name == "ofi" and self._options.fabric != "off"):
            raise ConfigError(f"there is a transport named {transport.name!r} already")
        self._added_transports.append(transport)

    @property
    def _features(self) -> set[str]:
        """The features that the options demand of every link."""
        features = {name for name in _FEATURES if self._options.get(name)}
        needs_link = self._options.device_p2p == "required" and not _has_nccl()
        return features | {"device_p2p"} if needs_link else features

    @property
    def _transports(self) -> list[Transport]:
        """The transports to try before TCP, in order."""
        built_in = [SharedMemory()] if self._options.shared_memory else []
        needed = self._features
        return [each for each in self._added_transports + built_in if needed <= each.features]

    def _open_fabric(self) -> None:
        """Open what the `fabric` option asks for. Only a provider that it names must be there."""
        if self._options.fabric == "off":
            return
        try:
            self._fabric = Port(self._engine, providers.choose(self._options), self._features)
        except (UnavailableError, OSError) as error:
            if self._options.fabric != "auto":
                raise NotSupportedError(f"cannot use the fabric: {error}") from None
            self._why_no_fabric = str(error)

    def _close_fabric(self) -> None:
        fabric, self._fabric = self._fabric, None
        if fabric is not None:
            fabric.end()

    def _check_tcp_will_do(self, why_tcp: str) -> None:
        if features := self._features:
            raise NotSupportedError(
                f"only TCP is left ({why_tcp}), and it lacks {', '.join(sorted(features))}; "
                "leave that unset, or add a transport that has it"
            )

    def _check_capable(self, *any_of: str) -> None:
        if self._engine.closed:
            raise StateError("the worker is closed; make a new one")
        if self._options.capabilities.isdisjoint(any_of):
            raise NotSupportedError(f'this worker was made without the capability "{any_of[0]}"')

    def _check_not_started(self, what: str) -> None:
        if self._engine.loop is not None:
            raise StateError(f"a worker's {what} are fixed once it has started")


def _has_nccl() -> bool:
    try:
        from aiocomm.cuda import nccl
    except NotSupportedError:
        return False
    return nccl.is_available()
