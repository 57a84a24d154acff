import asyncio
import contextlib
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from aiocomm.checkpoints.tensor_file import TensorFile
from aiocomm.paramserver import (
    SGD,
    Adam,
    CheckpointError,
    ParameterClient,
    ParameterServer,
    checkpoint,
    snapshot,
)
from aiocomm.paramserver.shard import Part, SaveInTheWayError, Shard, ShardId
from tests.paramserver.helpers import LARGE, assert_same, initialize, noise, servers
from tests.support import turns, until


@pytest.fixture(autouse=True)
def nothing_is_copied(monkeypatch):
    monkeypatch.setattr(snapshot, "COPIED_BYTES", 0)
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 4096)


@pytest.mark.parametrize("shape", [(999, 5), (20_001,), (3, 2000), (), (0, 3), (4, 0)], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_snapshot_is_of_one_moment_whatever_another_thread_updates(shape, dtype):
    random, real = np.random.default_rng(0), "f4" if dtype == "f4" else "f8"
    part = Part.new(shape, 0, Adam(lr=3), np.array(noise(shape) * 99, dtype))
    for array in part.state.values():
        array[...] = 1
    shard, stop = Shard("job", ShardId(0, 1), True, {"w": part}), threading.Event()

    def train():
        while not stop.is_set():
            is_dense = not (shape and shape[0]) or random.random() < 0.02
            rows = None if is_dense else np.unique(random.integers(shape[0], size=20))
            update = "w", np.ones(part.shape_of(rows), real), rows
            with contextlib.suppress(SaveInTheWayError):
                shard.apply(1, shard.changes + 1, [update], False, None)
            stop.wait(0.0001)

    for _ in range(10):
        expected = {role: array.flatten() for role, array in part.arrays().items()}
        found = {role: np.zeros_like(array) for role, array in expected.items()}
        taken, steps = snapshot.Snapshot(shard), part.steps
        stop.clear()
        (trainer := threading.Thread(target=train)).start()
        for _, start, arrays in taken.pieces():
            for role, array in arrays.items():
                found[role][start : start + array.size] = array.ravel()
            stop.wait(0.0003)
        stop.set()
        trainer.join()
        assert taken.shard.parts["w"].steps == steps
        for role, array in expected.items():
            assert_same(found[role], array)


@pytest.mark.parametrize("disk_fails", [False, True])
async def test_rows_are_updated_during_a_save_and_a_dense_update_waits_for_it(
    tmp_path, monkeypatch, disk_fails
):
    is_writing, may_write, write = threading.Event(), threading.Event(), TensorFile.write

    def slow_write(*args):
        is_writing.set()
        may_write.wait()
        if disk_fails:
            raise OSError("broken")
        write(*args)

    first = noise(LARGE)
    async with servers(1, checkpoint_dir=tmp_path) as listed, ParameterClient(listed) as ps:
        await initialize(ps, SGD(lr=1), {"w": first})
        with monkeypatch.context() as patch:
            patch.setattr(TensorFile, "write", slow_write)
            saving = asyncio.create_task(ps.save())
            try:
                await until(is_writing.is_set)
                for _ in range(3):
                    await ps.send_grad("w", noise((2, 64)), [0, 4000])
                assert (await ps.get_param("w", 4000) != first[4000]).all()
                dense = asyncio.create_task(ps.send_grad("w", first))
                await turns(100)
                assert_same(await ps.get_param("w", 1), first[1])
                assert not dense.done()
            finally:
                may_write.set()
            await dense
            with pytest.raises(CheckpointError) if disk_fails else contextlib.nullcontext():
                await saving
        assert_same(load_file(max(tmp_path.glob("checkpoint-*")))["0.values"], first)


async def test_the_saves_that_wait_share_one_task_and_one_later_moment(tmp_path, monkeypatch):
    may_write, write, moments = threading.Event(), checkpoint.write, []

    def slow_write(taken, path):
        moments.append(taken.shard.parts["w"].steps)
        may_write.wait()
        write(taken, path)

    async with (
        ParameterServer(checkpoint_dir=tmp_path) as server,
        ParameterClient([server.address]) as ps,
    ):
        await initialize(ps, SGD(), {"w": noise(LARGE)})
        monkeypatch.setattr(checkpoint, "write", slow_write)
        try:
            saves = [asyncio.create_task(ps.save())]
            await until(lambda: moments)
            await ps.send_grad("w", noise((1, 64)), [0])
            saves += [asyncio.create_task(ps.save()) for _ in range(20)]
            statistics = server._worker.statistics
            await until(lambda: statistics().handlers["paramserver.1.save"].running == 21)
            for _ in range(10):
                saves.pop().cancel()
            await turns()
            assert len(server._service._saver._tasks) == 2
        finally:
            may_write.set()
        await asyncio.gather(*saves)
    assert moments == [0, 1]
