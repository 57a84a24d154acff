import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import traceback
from datetime import timedelta

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")


def _be_rank(body, rank, size, backend, folder, timeout, variables, pipe):
    import torch
    import torch.distributed as dist

    import aiocomm.torch  # noqa: F401

    os.environ.update(GLOO_SOCKET_IFNAME="lo", **variables)
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=timeout), size, rank
        )
        result = body(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


@pytest.fixture(scope="session")
def _torch_is_loaded():
    """Importing torch takes seconds, so all ranks are forks of one process that has."""
    _CONTEXT.set_forkserver_preload(["torch", "torch.distributed.fsdp", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()
    from aiocomm.torch import compiled

    assert compiled.load() is not None


@pytest.fixture
def run_ranks(_torch_is_loaded, tmp_path_factory):
    """Gives what `body(rank, size)` returns in each rank of a group; "died" for one that did."""

    def run(body, size=3, backend="aiocomm", timeout=60, compiled=True):
        folder = tmp_path_factory.mktemp("ranks")
        variables = {} if compiled else {"TORCH_EXTENSIONS_DIR": str(folder), "CXX": "no-compiler"}
        with contextlib.ExitStack() as stack:
            readers = []
            for rank in range(size):
                reader, writer = _CONTEXT.Pipe(duplex=False)
                readers.append(stack.enter_context(reader))
                arguments = body, rank, size, backend, folder, timeout, variables, writer
                process = _CONTEXT.Process(target=_be_rank, args=arguments)
                with writer:
                    process.start()
                for step in process.close, process.join, process.kill:
                    stack.callback(step)
            outcomes = list(map(_outcome, readers))
        failures = [failure for _, failure in outcomes if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in outcomes]

    return run


def _outcome(reader):
    try:
        return reader.recv()
    except EOFError:
        return "died", None
