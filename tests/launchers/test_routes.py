"""Choosing the address at which other machines can reach this one."""

import pytest

from aiocomm.transports.routes import reachable_host
from tests.collectives.worlds import one_loop
from tests.launchers.machines import one_machine, two_machines
from tests.support import peer_process

ANSWER = """
from aiocomm.transports.routes import reachable_host
while True:
    try:
        print(reachable_host(input()))
    except aiocomm.ConfigError as error:
        print(error)
"""


async def ask(process, host):
    process.tell(host)
    return await process.line()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LOCALHOST"])
def test_loopback_stays_loopback(host):
    assert reachable_host(host) == "127.0.0.1"


@one_loop
async def test_the_route_to_the_peer_decides_and_not_the_default_one(tmp_path):
    with two_machines(tmp_path) as (_, second):
        async with peer_process(ANSWER, prefix=second.prefix) as process:
            for host in ("node01", "10.9.0.1", "10.9.0.2"):
                assert await ask(process, host) == "10.9.0.2"
            assert await ask(process, "172.17.0.5") == "172.17.0.1"


@one_loop
async def test_an_own_name_that_resolves_to_loopback_gives_the_best_outer_address(tmp_path):
    with one_machine(tmp_path) as machine:
        async with peer_process(ANSWER, prefix=machine.prefix) as process:
            assert await ask(process, "node01") == "127.0.0.1"
            assert "no route to '10.9.0.2'" in await ask(process, "10.9.0.2")
            assert "no route to 'a..b'" in await ask(process, "a..b")
            machine.ip("link add in type veth", "address add 10.9.0.1/24 dev in", "link set in up")
            assert await ask(process, "node01") == "10.9.0.1"
            machine.add_dead_end("172.17.0.1")
            assert await ask(process, "node01") == "172.17.0.1"
            assert await ask(process, "localhost") == "127.0.0.1"
