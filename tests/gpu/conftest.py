"""Each test runs on a simulated device, and on a real one where there is one."""

import contextlib
import logging
import sys
import threading

import numpy as np
import pytest

import aiocomm
from tests.gpu.simulated import make_cupy
from tests.gpu.simulated_nccl import make_nccl

NCCL_TURNS = "aiocomm.collectives.nccl_turns"


class Gpu:
    def __init__(self, cupy, stack):
        self.cupy = cupy
        self.count = cupy.cuda.runtime.getDeviceCount()
        self.get = cupy.asnumpy
        self._stack = stack

    def put(self, values, device=0):
        with self.cupy.cuda.Device(device):
            return self.cupy.asarray(np.asarray(values))

    def need(self, count):
        if self.count < count:
            pytest.skip(f"this needs {count} GPUs")

    def busy_stream(self):
        """A stream that does nothing until the event is set."""
        stream, release = self.cupy.cuda.Stream(non_blocking=True), threading.Event()
        stream.launch_host_func(lambda _: release.wait(), None)
        self._stack.callback(release.set)
        return stream, release


def forget_adapters():
    for name in list(sys.modules):
        if name.startswith(("aiocomm.cuda", "aiocomm.collectives.on_device", NCCL_TURNS)):
            del sys.modules[name]
    vars(aiocomm).pop("cuda", None)
    vars(aiocomm.collectives).pop("nccl_turns", None)


@pytest.fixture(scope="session")
def real_cupy():
    cupy = pytest.importorskip("cupy", reason="a real GPU needs aiocomm[cuda]")
    if not cupy.cuda.is_available():
        pytest.skip("this machine has no GPU")
    return cupy


@pytest.fixture(params=["simulated", "real"])
def gpu(request, monkeypatch):
    with contextlib.ExitStack() as stack:
        stack.callback(forget_adapters)
        if request.param == "real":
            yield Gpu(request.getfixturevalue("real_cupy"), stack)
            return
        yield simulate(stack, monkeypatch)


@pytest.fixture
def simulated(monkeypatch):
    """For the rules that only the simulated device can show to have been kept."""
    with contextlib.ExitStack() as stack:
        stack.callback(forget_adapters)
        yield simulate(stack, monkeypatch)


def simulate(stack, monkeypatch):
    cupy = make_cupy(stack)
    cupy.cuda.nccl = make_nccl(cupy, stack)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    return Gpu(cupy, stack)


@pytest.fixture(autouse=True)
def leaves_nothing_behind(request):
    # The real CUDA and NCCL keep descriptors for as long as the process lives.
    if "real" not in request.node.name:
        request.getfixturevalue("leaves_nothing_on_the_loop")


@pytest.fixture
def why_staged(caplog):
    caplog.set_level(logging.DEBUG, "aiocomm.communicator")
    return lambda: {record.args[1] for record in caplog.records if "staging" in record.msg}
