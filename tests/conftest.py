import asyncio
import gc
import inspect
import os
import signal

import pytest
import uvloop

from aiocomm.testing import endpoint_pair, no_leaks
from tests.interruptions import constant_interruptions

# Every process that imports NumPy would start a thread for each core, and those spin at first.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The first loop opens descriptors that last as long as the process.
uvloop.new_event_loop().close()


def pytest_addoption(parser):
    parser.addoption(
        "--interrupt",
        action="store_true",
        help="force a collection and a signal at every point inside the engine",
    )
    parser.addoption(
        "--one-loop",
        choices=["asyncio", "uvloop"],
        help="of the tests that run on both loops, keep only the case for this one",
    )
    parser.addoption(
        "--fabric",
        metavar="PROVIDER",
        help="run the tests of transports, placements and networks over this libfabric provider",
    )


def pytest_configure(config):
    if provider := config.getoption("fabric"):
        os.environ["AIOCOMM_FABRIC"] = provider


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "transport" in metafunc.fixturenames and not any("transport" in m.args[0] for m in marks):
        names = ["ofi"] if metafunc.config.getoption("fabric") else ["shm", "tcp"]
        metafunc.parametrize("transport", names, indirect=True)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More workers than cores, since many tests mostly wait. Some need gigabytes, hence the cap."""
    return min(2 * len(os.sched_getaffinity(0)), 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("fabric"):
        items[:] = filter(can_use_a_fabric, items)
    for item in items:
        sample = item.get_closest_marker("sampled")
        if sample and not any(part in item.callspec.id for part in sample.args):
            item.add_marker("exhaustive")
    if loop := config.getoption("one_loop"):
        keep_one_loop(items, loop)


def keep_one_loop(items, loop):
    other = "uvloop" if loop == "asyncio" else "asyncio"
    kept = {item.nodeid for item in items if not item.get_closest_marker("exhaustive")}
    items[:] = [
        item
        for item in items
        if f"[{other}" not in item.nodeid
        or item.nodeid.replace(f"[{other}", f"[{loop}") not in kept
    ]


def can_use_a_fabric(item):
    names = item.function.__code__.co_names
    if item.config.getoption("fabric") == "shm":
        # A peer that is killed inside one of that provider's locks hangs the others.
        is_in_one_process = "pair" in item.fixturenames or {"endpoint_pair", "world"} & {*names}
        if not is_in_one_process or any("process" in name for name in names):
            return False
    elif "Network" in names:
        return True
    parameters = getattr(item, "callspec", None) and item.callspec.params
    return parameters and (
        parameters.get("transport") == "ofi" or parameters.get("placement") in ("tcp", "mixed")
    )


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    # With torch and Dask imported, each full collection would take a quarter of a second.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.config.getoption("interrupt") or item.get_closest_marker("interrupts_itself"):
        return (yield)
    with constant_interruptions():
        return (yield)


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def leaves_nothing_behind(request):
    if inspect.iscoroutinefunction(request.function):
        request.getfixturevalue("leaves_nothing_on_the_loop")
        yield
    else:
        with no_leaks():
            yield


@pytest.fixture
async def leaves_nothing_on_the_loop(request):
    with no_leaks():
        watchdog = asyncio.get_running_loop().call_later(0.9 * time_limit(request), cancel_tasks)
        yield
        # A thread of `to_thread` holds its function's variables for a moment after it has answered.
        await asyncio.get_running_loop().shutdown_default_executor()
        watchdog.cancel()


def time_limit(request):
    if marker := request.node.get_closest_marker("timeout"):
        return marker.args[0]
    return float(request.config.getoption("timeout") or request.config.getini("timeout"))


def cancel_tasks():
    # uvloop swallows the exception that pytest-timeout raises, so a hung test would never end.
    for task in asyncio.all_tasks():
        task.cancel("the test ran out of time")


@pytest.fixture
def transport(request):
    return request.param


@pytest.fixture
async def pair(transport):
    async with endpoint_pair(transport) as connected:
        yield connected
