import pytest

from tests.core.conftest import new_worker as new_worker
from tests.support import certificates


@pytest.fixture
def issue(tmp_path):
    return certificates(tmp_path)


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """For 127.0.0.1 and localhost."""
    return certificates(tmp_path_factory.mktemp("tls"))()
