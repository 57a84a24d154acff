import asyncio

import numpy as np
import pytest
import torch

from aiocomm import ConfigError
from aiocomm.paramserver import (
    SGD,
    Adagrad,
    Adam,
    Normal,
    ParameterClient,
    Uniform,
    Zeros,
    filling,
)
from tests.paramserver.helpers import assert_same, initialize, job, servers
from tests.support import until

DRAWN = {
    "table": Normal((5003, 67), 1, 0.5, seed=3),
    "flat": Uniform(300_007, -2, 3, seed=2**70, dtype="float64"),
    "two rows": Normal((2, 3, 70_001), dtype=np.float64),
    "small": Uniform([3, 2]),
    "scalar": Normal(()),
    "empty": Normal((0, 4)),
    "counts": Zeros((70_000, 3), dtype="int64"),
}


async def test_the_same_bits_are_drawn_by_any_number_of_servers(monkeypatch):
    async with job(SGD(), DRAWN, 1) as ps:
        expected = await ps.get_params(DRAWN)
    for name, values in expected.items():
        assert (values.shape, values.dtype) == (DRAWN[name].shape, DRAWN[name].dtype)
    monkeypatch.setattr(filling, "_SLICE", 50_001)
    for count in (2, 3, 7):
        async with job(SGD(), DRAWN, count) as ps:
            for name, values in (await ps.get_params(DRAWN)).items():
                assert_same(values, expected[name])


async def test_values_follow_their_distribution_and_their_seed():
    first = DRAWN | {"other": Normal((5003, 67), 1, 0.5, seed=4)}
    async with job(SGD(), first, 3) as ps:
        got = await ps.get_params(first)
    table, flat = got["table"], got["flat"]
    assert (table.mean(), table.std()) == pytest.approx((1, 0.5), abs=0.005)
    assert np.mean(abs(table - 1) < 0.5) == pytest.approx(0.6827, abs=0.005)
    assert abs(np.corrcoef(table.ravel(), got["other"].ravel())[0, 1]) < 0.01
    assert np.histogram(flat, 5, (-2, 3))[0] == pytest.approx([60_001] * 5, rel=0.02)
    assert len(np.unique(flat)) == len(flat)
    assert not got["counts"].any()


async def test_rounding_takes_no_value_out_of_a_uniform_interval():
    first = {"narrow": Uniform(10_000, 0.7, 0.7000003), "point": Uniform(5, 2, 2)}
    async with job(SGD(), first, 1) as ps:
        narrow, point = (await ps.get_params(first)).values()
    assert 0.7 <= float(narrow.min()) < float(narrow.max()) < 0.7000003
    assert point.tolist() == [2] * 5


@pytest.mark.parametrize("optimizer", [Adam(), Adagrad(initial_accumulator_value=3)])
async def test_a_drawn_parameter_trains_like_one_that_was_sent(optimizer):
    async with job(optimizer, {"w": DRAWN["table"]}) as drawn:
        values = await drawn.get_param("w")
        async with job(optimizer, {"w": values}) as sent:
            for ps in (drawn, sent):
                await ps.send_grad("w", values)
            assert_same(await drawn.get_param("w"), await sent.get_param("w"))


def test_shapes_and_dtypes_are_taken_as_people_write_them():
    for shape, dtype in [(torch.Size([2, 3]), torch.float64), (np.array([2, 3]), " Float64 ")]:
        assert Zeros(shape, dtype=dtype) == Zeros((2, 3), dtype=float)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Zeros((2, -1)), "negative"),
        (lambda: Zeros((5e7, 64)), "whole numbers"),
        (lambda: Zeros((1 << 40, 1 << 40)), "too large"),
        (lambda: Zeros(3, dtype="float16"), "dtype must be"),
        (lambda: Zeros(3, dtype="nonsense"), "dtype must be"),
        (lambda: Normal(3, dtype="int32"), "use Zeros"),
        (lambda: Normal(3, std=-1), "negative"),
        (lambda: Normal(3, mean=float("nan")), "finite"),
        (lambda: Normal(3, std=1e38), "would not fit"),
        (lambda: Normal(3, seed=None), "seed"),
        (lambda: Uniform(3, 2, 1), "above"),
        (lambda: Uniform(3, -1e308, 1e308, dtype="f8"), "would not fit"),
    ],
)
def test_bad_settings_are_refused(make, text):
    with pytest.raises(ConfigError, match=text):
        make()


async def test_a_table_that_no_server_has_room_for_is_refused_and_the_servers_go_on():
    async with servers(2) as listed, ParameterClient(listed) as ps:
        with pytest.raises(MemoryError, match="use more servers"):
            await ps.init_param("w", Normal((1 << 40, 64)), Adam())
        assert await ps.begin_init()
        await initialize(ps, SGD(), {"w": Zeros(2)})
        assert_same(await ps.get_param("w"), np.zeros(2, "f4"))


async def test_a_cancelled_draw_stops_and_leaves_no_parameter(monkeypatch):
    slices = []
    monkeypatch.setattr(filling, "_SLICE", 1)
    monkeypatch.setattr(Zeros, "_fill", lambda *args: slices.append(None))
    async with servers(1) as listed, ParameterClient(listed) as ps:
        drawing = asyncio.create_task(ps.init_param("w", Zeros(10**7), SGD()))
        await until(lambda: slices)
        drawing.cancel()
        await asyncio.wait([drawing])
        assert await ps.begin_init()
        await ps.finish_init()
        with pytest.raises(KeyError):
            await ps.get_param("w")
    assert len(slices) < 10**7
