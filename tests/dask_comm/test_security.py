import ssl

import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError

from aiocomm import ConfigError
from tests.dask_comm.helpers import LOOPBACK, comm_pair, listening, security_from
from tests.support import certificates


async def test_dasks_certificates_are_used(tmp_path, transport):
    issue = certificates(tmp_path)
    dialling = security_from(issue("client.example")).get_connection_args("client")
    serving = security_from(issue("hub.example")).get_listen_args("scheduler")
    async with comm_pair(dialling, serving) as (near, far):
        await near.write("secret")
        assert await far.read() == "secret"
        assert near.extra_info["transport"] == {"shm": "shm", "tcp": "tls"}[transport]
        assert near.extra_info["certificate_names"] == ("hub.example",)
        assert far.extra_info["certificate_names"] == ("client.example",)


async def test_aiocomms_own_certificates_satisfy_require_encryption(tmp_path, monkeypatch):
    tls = certificates(tmp_path)()
    for name in ("cert", "key", "ca"):
        monkeypatch.setenv(f"AIOCOMM_TLS_{name.upper()}", getattr(tls, name))
    monkeypatch.setenv("AIOCOMM_SHARED_MEMORY", "no")
    required = {"require_encryption": True}
    async with comm_pair(required, required) as (near, _):
        assert near.extra_info["transport"] == "tls"


async def test_require_encryption_without_a_certificate_is_refused():
    with pytest.raises(ConfigError, match="require_encryption"):
        listen(LOOPBACK, print, require_encryption=True)
    async with comm_pair() as (near, _):  # whose plaintext worker must not be used again
        with pytest.raises(ConfigError, match="require_encryption"):
            await connect(near.peer_address, require_encryption=True)


async def test_neither_side_falls_back_to_plaintext(tmp_path):
    security = security_from(certificates(tmp_path)())
    for serving, dialling in [
        (security.get_listen_args("scheduler"), {}),
        ({}, security.get_connection_args("client")),
    ]:
        async with listening(**serving) as (listener, accepted):
            with pytest.raises(CommClosedError, match="TLS"):
                await connect(listener.contact_address, **dialling)
            assert accepted.empty()


async def test_a_certificate_from_another_authority_is_refused(tmp_path):
    own = certificates(tmp_path)()
    stranger = security_from(certificates(tmp_path)(trusting=own))
    async with listening(**security_from(own).get_listen_args("worker")) as (listener, accepted):
        with pytest.raises(FatalCommClosedError):
            await connect(listener.contact_address, **stranger.get_connection_args("client"))
        assert accepted.empty()


def test_a_context_that_checks_no_peer_is_refused():
    with pytest.raises(ConfigError, match="mutual TLS"):
        listen(LOOPBACK, print, ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))


async def test_the_token_is_checked(monkeypatch):
    monkeypatch.setenv("AIOCOMM_TOKEN", "right")
    async with comm_pair() as (near, _):
        assert not near.closed()
    async with listening() as (listener, accepted):
        monkeypatch.setenv("AIOCOMM_TOKEN", "wrong")
        with pytest.raises(FatalCommClosedError, match="token"):
            await connect(listener.contact_address)
        assert accepted.empty()


@pytest.mark.parametrize("address", ["aiocomm://", "aiocomm://0.0.0.0:0"])
async def test_listening_beyond_loopback_needs_a_guard(address):
    with pytest.raises(ConfigError, match="AIOCOMM_TOKEN"):
        await listen(address, print)
