import numpy as np
import pytest

from aiocomm import ConfigError, paramserver
from aiocomm.paramserver import SGD, Adadelta, Adam
from tests.paramserver.helpers import LARGE, assert_same, job, noise

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.8, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
]


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.optim.SGD([torch.zeros(1)]).step()  # its late imports open descriptors
    return torch


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
@pytest.mark.parametrize(
    ("dtype", "tolerance", "falling"),
    [("f4", 1e-5, {}), ("f8", 1e-12, {"total_iters": 6, "end_factor": 0.25})],
)
async def test_steps_agree_with_torch(torch, kind, settings, dtype, tolerance, falling):
    first = noise((13, 7), dtype=dtype)
    theirs = torch.tensor(first)
    reference = getattr(torch.optim, kind)([theirs], **settings)
    schedule = torch.optim.lr_scheduler.LinearLR(reference, 1, **(falling or {"end_factor": 1}))
    optimizer = getattr(paramserver, kind)(**settings, **falling)
    async with job(optimizer, {"dense": first, "by rows": first}, count=1) as ps:
        for step in range(1, 11):
            gradient = noise(first.shape, step, dtype)
            theirs.grad = torch.tensor(gradient)
            reference.step()
            schedule.step()
            await ps.send_grad("dense", gradient)
            await ps.send_grad("by rows", gradient[::-1], rows=np.arange(13)[::-1])
        dense, by_rows = (await ps.get_params(["dense", "by rows"])).values()
    np.testing.assert_allclose(dense, theirs.numpy(), rtol=tolerance, atol=tolerance)
    assert_same(by_rows, dense)


async def test_sparse_steps_do_not_depend_on_the_number_of_servers():
    results = []
    for count in (1, 3):
        async with job(Adam(lr=0.1, total_iters=9), {"w": noise(LARGE)}, count) as ps:
            for step, rows in enumerate([[0, 1], [4098, 1], [2000, 2000], [0, 4098]]):
                await ps.send_grad("w", noise((2, 64), step), rows)
            results.append(await ps.get_param("w"))
    assert_same(*results)
    assert (results[0] != noise(LARGE)).any(axis=1).nonzero()[0].tolist() == [0, 1, 2000, 4098]


async def test_repeated_rows_add_up_before_one_step():
    gradient = noise((3, 64))
    async with job(Adadelta(), {"a": noise(LARGE), "b": noise(LARGE)}) as ps:
        await ps.send_grad("a", gradient, rows=[4000, 3, 4000])
        await ps.send_grad("b", np.stack([gradient[1], gradient[0] + gradient[2]]), rows=[3, 4000])
        assert_same(await ps.get_param("a"), await ps.get_param("b"))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
async def test_integers_round_to_the_nearest_exactly_and_stop_at_their_limits(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    async with job(SGD(lr=1), {"n": np.array([9, 9, 9, 10, high - 5, high - 1, low], dtype)}) as ps:
        await ps.send_grad("n", np.array([0.4, 0.6, -0.5, -0.5, -2, -1e30, 3]))
        assert_same(await ps.get_param("n"), np.array([9, 8, 10, 10, high - 3, high, low], dtype))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (SGD, "lr", -1),
        (SGD, "lr", float("nan")),
        (SGD, "momentum", "0.9"),
        (SGD, "nesterov", True),
        (SGD, "total_iters", 0),
        (SGD, "end_factor", 0.5),
        (Adadelta, "rho", 1.5),
        (Adam, "betas", (0.9, 1)),
    ],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(ConfigError, match=name):
        kind(**{name: value})
