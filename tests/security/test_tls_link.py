import pytest

from aiocomm.testing import CONFORMANCE_CHECKS


@pytest.mark.parametrize("check", CONFORMANCE_CHECKS, ids=lambda check: check.__name__)
async def test_the_link_conforms(check, tls):
    await check("tls", tls=tls)
