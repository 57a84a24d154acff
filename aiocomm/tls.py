"""The `tls` option: a certificate, its key, and the authority that peers must be signed by."""

from __future__ import annotations

import functools
import os
import ssl
from collections.abc import Callable

from aiocomm.address import Address
from aiocomm.errors import ConfigError

_Path = str | os.PathLike[str]


class TLS:
    """Mutual TLS from PEM files, which are read and checked here. See docs/security.md.

    Both sides show `cert`, and accept only one that `ca` has signed. The listener's must also name
    the host that was dialled, or `server_name` if the dialler gives one. `password` opens `key`.
    """

    def __init__(
        self,
        cert: _Path,
        key: _Path,
        ca: _Path,
        *,
        server_name: str | None = None,
        password: str | bytes | None = None,
    ) -> None:
        self._cert = _readable_file("cert", cert)
        self._key = _readable_file("key", key)
        self._ca = _readable_file("ca", ca)
        self._server_name = None if server_name is None else _host_name(server_name)
        if not isinstance(password, str | bytes | None):
            raise ConfigError(f"the TLS password must be str or bytes, not {_kind(password)}")
        self._password = password
        # load_cert_chain does not say which of its two files it could not read.
        _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "cert", self._cert)
        self._dialling = self._new_context(ssl.PROTOCOL_TLS_CLIENT)
        self._listening = self._new_context(ssl.PROTOCOL_TLS_SERVER)
        self._listening.num_tickets = 0  # no session is resumed: each shows its certificate

    @property
    def cert(self) -> str:
        """An absolute path, as `key` and `ca` are."""
        return self._cert

    @property
    def key(self) -> str:
        return self._key

    @property
    def ca(self) -> str:
        return self._ca

    @property
    def server_name(self) -> str | None:
        return self._server_name

    def __repr__(self) -> str:
        name = "" if self.server_name is None else f", server_name={self.server_name!r}"
        return f"TLS({self.cert!r}, {self.key!r}, {self.ca!r}{name})"

    def __reduce__(self) -> tuple[Callable[..., TLS], tuple[str, str, str]]:
        # Contexts cannot be pickled, so `spawn`'s children read the files again.
        rebuild = functools.partial(TLS, server_name=self.server_name, password=self._password)
        return rebuild, (self.cert, self.key, self.ca)

    def _new_context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        _load_certificates(context, "ca", self.ca)
        is_encrypted = False

        def give_password() -> bytes:  # without this, OpenSSL would prompt on the terminal
            nonlocal is_encrypted
            is_encrypted = True
            return os.fsencode(self._password or b"")

        try:
            context.load_cert_chain(self.cert, self.key, give_password)
        except (OSError, ValueError) as error:
            reason = getattr(error, "reason", None)
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                cause = f"does not belong to the certificate {self.cert}"
            elif is_encrypted and self._password:
                cause = "cannot be opened with this password"
            elif is_encrypted:
                cause = "is encrypted; give its password"
            elif reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
                cause = f"or its certificate {self.cert} is too weak ({reason})"
            else:
                cause = "holds no private key in PEM format"
            raise ConfigError(f"the TLS key {self.key} {cause}") from None
        return context


def _kind(value: object) -> str:
    return type(value).__name__


def _readable_file(role: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(
            f"TLS needs cert, key and ca, each the path of a PEM file; {role} is {_kind(value)}"
        )
    text = os.fsdecode(value)
    if not text or not text.isprintable() or "-----BEGIN" in text:  # a key must not be quoted
        raise ConfigError(f"the TLS {role} must be the path of a PEM file, not its contents")
    path = os.path.abspath(text)
    try:
        open(path, "rb").close()
    except OSError as error:
        raise ConfigError(f"the TLS {role} {path} cannot be read: {error.strerror}") from None
    return path


def _host_name(name: str) -> str:
    try:
        return Address(name, 0).host.encode("idna").decode()  # as the ssl module will
    except (ValueError, TypeError):
        raise ConfigError(f"server_name must be a host name or IP address, not {name!r}") from None


def _load_certificates(context: ssl.SSLContext, role: str, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except OSError:
        raise ConfigError(f"the TLS {role} {path} holds no certificate in PEM format") from None
