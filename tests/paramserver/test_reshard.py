import contextlib
import resource
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from aiocomm import MismatchError
from aiocomm.paramserver import (
    SGD,
    Adadelta,
    Adam,
    CheckpointError,
    Normal,
    ParameterClient,
    ParameterServer,
    checkpoint,
    resharding,
)
from aiocomm.paramserver.resharding import reshard
from tests.paramserver.helpers import LARGE, assert_same, initialize, noise
from tests.paramserver.test_checkpoints import VERSION_1, step_the_sample

PARAMETERS = {
    "table": (Normal(LARGE), Adam(0.1, amsgrad=True, total_iters=5)),
    "two rows": (noise((2, 70_001), dtype="f8"), SGD(0.1, 0.9, 0.5)),
    "counts": (np.arange(300_000, dtype="i4"), Adadelta(900)),
    "../bias": (noise(3), Adam()),
    "scalar": (np.array(2.0), SGD(0.1, 0.9)),
    "empty": (noise((0, 2)), Adam()),
}


@contextlib.asynccontextmanager
async def serving(folders):
    async with contextlib.AsyncExitStack() as stack:
        started = [
            await stack.enter_async_context(ParameterServer(checkpoint_dir=each))
            for each in folders
        ]
        yield await stack.enter_async_context(ParameterClient([each.address for each in started]))


async def step(ps):
    values = await ps.get_params(PARAMETERS)
    await ps.send_grads({name: np.cos(each) for name, each in values.items()})
    await ps.send_grad("table", noise((2, 64)), [5, 4000])
    return await ps.get_params(PARAMETERS)


async def trained(root, name, count):
    made = folders(root, name, count)
    async with serving(made) as ps:
        for name, (values, optimizer) in PARAMETERS.items():
            await ps.init_param(name, values, optimizer)
        await ps.finish_init()
        await step(ps)
    return made


def folders(root, name, count):
    return [root / f"{name}{number}" for number in range(count)]


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def everything_in(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("counts", [(1, 3), (2, 3, 1), (3, 2, 2, 5)], ids=str)
async def test_training_goes_on_with_the_same_bits(tmp_path, monkeypatch, counts):
    monkeypatch.setattr(resharding, "_PIECE", 30_011)
    current = original = await trained(tmp_path / "old", "a", counts[0])
    before = everything_in(tmp_path / "old")
    for name, count in zip("bcd", counts[1:], strict=False):
        reshard(current[::-1], current := folders(tmp_path, name, count))
    assert everything_in(tmp_path / "old") == before
    record = checkpoint.read(newest(original[0])).applied.pairs()
    assert [number for _, number in record] == [2]
    assert all(checkpoint.read(newest(each)).applied.pairs() == record for each in current)
    async with serving(original) as old, serving(current) as new:
        expected = await step(old)
        for name, values in (await step(new)).items():
            assert_same(values, expected[name])
    with pytest.raises(MismatchError):
        async with serving([current[0], original[-1]]):
            pass


async def test_the_command_reshards_a_version_1_checkpoint(tmp_path):
    (tmp_path / "old one").mkdir()
    shutil.copy(VERSION_1, tmp_path / "old one" / "checkpoint-00000002.safetensors")
    command = [sys.executable, "-m", "aiocomm", "reshard", "--from", "old one/", "--to=x", "--to=y"]
    runs = [subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in "12"]
    assert (runs[0].returncode, runs[0].stdout) == (0, "server 1 of 2: x\nserver 2 of 2: y\n")
    assert runs[1].returncode == 1
    assert runs[1].stderr.startswith("Error: ")
    assert "has checkpoints already" in runs[1].stderr
    async with (
        serving([tmp_path / "old one"]) as old,
        serving([tmp_path / "x", tmp_path / "y"]) as new,
    ):
        expected = await step_the_sample(old)
        for name, values in (await step_the_sample(new)).items():
            assert_same(values, expected[name])


async def test_a_set_that_is_not_one_whole_job_is_refused_and_nothing_is_written(tmp_path):
    (a, b), (_, stranger) = await trained(tmp_path, "a", 2), await trained(tmp_path, "b", 2)
    twin, damaged = (shutil.copytree(b, tmp_path / name) for name in ("twin", "damaged"))
    whole = bytearray(newest(b).read_bytes())
    whole[-5] ^= 1
    newest(damaged).write_bytes(whole)
    reshard([a, b], later := folders(tmp_path, "later", 2))
    (empty := tmp_path / "empty").mkdir()
    (link := tmp_path / "link").symlink_to(a)
    new = tmp_path / "new"
    checkpoints = sorted(tmp_path.rglob("checkpoint-*"))
    for sources, targets, text in [
        ([a], [new], "incomplete.*number 2 of 2"),
        ([b], [new], "incomplete.*number 1 of 2"),
        ([a, stranger], [new], "different jobs"),
        ([a, later[1]], [new], "different jobs"),
        ([a, b, twin], [new], "both server number 2"),
        ([a, damaged], [new], "damaged.*checksum"),
        ([a, empty], [new], "has no checkpoint"),
        ([a, tmp_path / "absent"], [new], "cannot read"),
        ([a, b], [new, new], "named twice"),
        ([a, b], [link], "named twice"),
        ([a, b], [a / "inner"], "inside"),
        ([a, b], [new, twin], "has checkpoints already"),
    ]:
        with pytest.raises(CheckpointError, match=text):
            reshard(sources, targets)
    async with ParameterServer(checkpoint_dir=b):
        with pytest.raises(CheckpointError, match="stop it first"):
            reshard([a, b], [new])
    assert sorted(tmp_path.rglob("checkpoint-*")) == checkpoints


async def test_a_full_disk_leaves_no_target_and_the_next_try_works(tmp_path):
    old, new = await trained(tmp_path, "a", 2), folders(tmp_path, "b", 3)
    reshard(old, trial := folders(tmp_path, "c", 3))
    sizes = [newest(each).stat().st_size for each in trial]
    assert max(sizes) > sizes[0], "the first target must be written before the failure"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (sizes[0], limits[1]))
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            reshard(old, new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for each in new for path in each.iterdir()} == {".lock"}
    reshard(old, new)


async def test_parts_that_a_crash_left_at_different_steps_are_kept_and_reported(tmp_path, caplog):
    old = await trained(tmp_path, "a", 2)
    newest(old[1]).unlink()
    reshard(old, [tmp_path / "new"])
    assert "'table' have taken from 0 to 2 steps" in caplog.text
    assert checkpoint.read(newest(tmp_path / "new")).parts["table"].steps == 2
    async with serving(old) as before, serving([tmp_path / "new"]) as after:
        assert_same(await after.get_param("table"), await before.get_param("table"))


async def test_no_tensor_is_held_whole(tmp_path):
    async with serving([tmp_path / "old"]) as ps:
        await initialize(ps, SGD(), {"w": Normal((2, 4 << 20))})
    tracemalloc.start()
    try:
        reshard([tmp_path / "old"], folders(tmp_path, "new", 2))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
