import subprocess
from pathlib import Path

import pytest

from aiocomm.transports import UnavailableError
from aiocomm.transports.fabric import library


@pytest.fixture(scope="session", autouse=True)
def libfabric():
    try:
        library.load()
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["tcp;ofi_rxm", "shm"])
def provider(request, monkeypatch):
    """Every worker of the test and of its processes uses it, in place of shared memory."""
    monkeypatch.setenv("AIOCOMM_FABRIC", request.param)
    monkeypatch.setenv("AIOCOMM_SHARED_MEMORY", "no")
    return request.param


@pytest.fixture(scope="session")
def compile_c():
    """Compiles against libfabric's own headers."""
    header = subprocess.run(
        ["cc", "-E", "-include", "rdma/fabric.h", "-"], input=b"", capture_output=True
    )
    if header.returncode:
        pytest.skip("this needs libfabric's headers")

    def compile_c(*arguments):
        subprocess.run(["cc", f"-I{Path(__file__).parents[2]}", *arguments], check=True)

    return compile_c


@pytest.fixture(scope="session")
def strict_folder(compile_c, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    real = next(
        word for word in Path("/proc/self/maps").read_text().split() if "/libfabric." in word
    )
    source = Path(__file__).with_name("strict.c")
    compile_c("-shared", "-fPIC", f'-DREAL="{real}"', source, "-o", folder / "libfabric.so.1")
    return folder
