import contextlib
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from aiocomm.paramserver import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    CheckpointError,
    ParameterClient,
    checkpoint,
)
from tests.paramserver.helpers import assert_same, initialize, servers
from tests.support import until

# Written by `train_the_sample`. Never write it again: every later release must open it as it is.
VERSION_1 = Path(__file__).parent / "checkpoint-version-1.safetensors"
SAMPLE = {
    "weights": (np.ones((3, 2), "f4"), Adam(0.1, amsgrad=True, total_iters=9, end_factor=0.5)),
    "../bias é": (np.arange(3.0), SGD(0.1, 0.9, nesterov=True, weight_decay=0.1)),
    "__metadata__": (np.array(2**63 + 1, "u8"), Adagrad(5, 0.1, initial_accumulator_value=1)),
    "": (np.arange(2, dtype="i4"), Adadelta(900, maximize=True)),
}


@contextlib.asynccontextmanager
async def running(directory, **options):
    async with servers(1, checkpoint_dir=directory, **options) as at, ParameterClient(at) as ps:
        yield ps


async def step_the_sample(ps):
    await ps.send_grads({name: np.ones_like(values) for name, (values, _) in SAMPLE.items()})
    return await ps.get_params(SAMPLE)


async def train_the_sample(ps):
    for name, (values, optimizer) in SAMPLE.items():
        await ps.init_param(name, values, optimizer)
    await ps.finish_init()
    await step_the_sample(ps)
    await step_the_sample(ps)


def contents(directory):
    return {path: path.read_bytes() for path in sorted(directory.glob("checkpoint-*"))}


async def count_to(ps, last):
    await initialize(ps, SGD(lr=1, maximize=True), {"n": np.zeros(1000)})
    for _ in range(last):
        await ps.send_grad("n", np.ones(1000))
        await ps.save()


async def test_a_version_1_checkpoint_opens_whole(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "checkpoint-00000002.safetensors")
    assert [number for _, number in checkpoint.read(VERSION_1).applied.pairs()] == [2]
    async with running(tmp_path) as resumed, running(None) as fresh:
        await train_the_sample(fresh)
        expected = await step_the_sample(fresh)
        for name, values in (await step_the_sample(resumed)).items():
            assert_same(values, expected[name])


async def test_any_damaged_byte_is_noticed(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged"
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(checkpoint.DamagedError):
            checkpoint.read(path)


async def test_a_name_never_becomes_a_path(tmp_path):
    names = ["../../escape", str(tmp_path / "absolute"), "clients", "a\0b", "\ud800", "."]
    async with running(tmp_path / "a" / "b") as ps:
        await initialize(ps, SGD(), {name: np.array([n]) for n, name in enumerate(names)})
    files = {path.name for path in tmp_path.rglob("*")}
    assert files == {"a", "b", ".lock", "checkpoint-00000001.safetensors"}
    async with running(tmp_path / "a" / "b") as ps:
        assert [got[0] for got in (await ps.get_params(names)).values()] == list(range(6))


async def test_a_restarted_server_goes_on_checkpointing_periodically_and_at_its_end(tmp_path):
    async with running(tmp_path) as ps:
        await count_to(ps, 0)
        await ps.send_grad("n", np.ones(1000))
    async with running(tmp_path, checkpoint_interval=0.01) as ps:
        await ps.send_grad("n", np.ones(1000))
        third = tmp_path / "checkpoint-00000003.safetensors"
        await until(third.exists)
    assert load_file(third)["0.values"][0] == 2
    assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("length", [0, 20, -1])
async def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    tmp_path, caplog, length
):
    async with running(tmp_path) as ps:
        await count_to(ps, 2)
    newest, whole = contents(tmp_path).popitem()
    newest.write_bytes(whole[:length])
    async with running(tmp_path) as ps:
        assert (await ps.get_param("n"))[0] == 1
        for _ in range(3):
            await ps.save()
    assert f"{newest} is damaged" in caplog.text
    assert Path(f"{newest}.damaged").read_bytes() == whole[:length]


@pytest.mark.parametrize("fault", ["damaged", "format version 2"])
async def test_a_server_refuses_to_start_from_what_it_cannot_read(tmp_path, fault):
    async with running(tmp_path) as ps:
        await count_to(ps, 1)
    older, newest = contents(tmp_path)
    if fault == "damaged":
        os.truncate(older, 100)
        os.truncate(newest, 100)
    else:
        with safe_open(newest, "numpy") as file:
            metadata = file.metadata()
        save_file({}, newest, metadata | {"version": "2"})
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"{newest.name} .* {fault}|{newest.name} is {fault}"):
        await running(tmp_path).__aenter__()
    assert contents(tmp_path) == before


async def test_a_full_disk_fails_that_save_and_keeps_the_last_checkpoint(tmp_path):
    async with running(tmp_path) as ps:
        await count_to(ps, 1)
        await ps.send_grad("n", np.ones(1000))
        before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # needs no right to mount
        try:
            with pytest.raises(CheckpointError, match=r"cannot write.*File too large"):
                await ps.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(tmp_path) == before
        assert len(list(tmp_path.iterdir())) == len(before) + 1
        await ps.save()
    assert load_file(max(contents(tmp_path)))["0.values"][0] == 2


async def test_two_servers_cannot_share_a_directory(tmp_path):
    async with running(tmp_path):
        with pytest.raises(CheckpointError, match="another server"):
            await running(tmp_path).__aenter__()
