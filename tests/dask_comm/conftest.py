import dask.config
import pytest


@pytest.fixture(autouse=True, scope="module")
def scratch_space(tmp_path_factory):
    with dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}):
        yield


@pytest.fixture
def transport(transport, monkeypatch):
    monkeypatch.setenv("AIOCOMM_SHARED_MEMORY", str(transport == "shm"))
    return transport
