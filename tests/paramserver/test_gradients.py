import numpy as np
import pytest
import torch

from aiocomm import MismatchError
from aiocomm._kernels.optimizer import add_up_rows
from aiocomm.paramserver import SGD, Adam
from tests.paramserver.helpers import LARGE, assert_same, job, noise

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

ROWS = [4098, 3, 2000, 3]


def embedding_gradient(rows=ROWS, length=LARGE[0]):
    table = torch.nn.Embedding(length, LARGE[1], sparse=True)
    weights = torch.from_numpy(noise((len(rows), LARGE[1])))
    (table(torch.tensor(rows, dtype=torch.long)) * weights).sum().backward()
    return table.weight.grad


def as_scipy(gradient):
    return pytest.importorskip("scipy.sparse").csr_array(gradient.to_dense().numpy())


@pytest.mark.parametrize(
    "form",
    [
        lambda gradient: gradient,
        lambda gradient: gradient.coalesce().requires_grad_(),
        lambda gradient: gradient.to_dense().to_sparse(),
        lambda gradient: gradient.to_dense().to_sparse_csr(),
        as_scipy,
    ],
    ids=["as it comes", "coalesced", "by element", "csr", "scipy"],
)
async def test_a_sparse_gradient_steps_only_its_rows(form):
    first = dict.fromkeys(["alone", "together", "by rows"], noise(LARGE, 1))
    async with job(Adam(lr=0.1, weight_decay=0.1), first, 3) as ps:
        await ps.send_grad("alone", form(embedding_gradient()))
        await ps.send_grads({"together": form(embedding_gradient())})
        await ps.send_grad("by rows", noise((4, 64)), ROWS)
        alone, together, expected = (await ps.get_params(first)).values()
    assert np.flatnonzero((expected != first["alone"]).any(1)).tolist() == [3, 2000, 4098]
    assert_same(alone, expected)
    assert_same(together, expected)


async def test_a_sparse_gradient_may_be_for_some_rows_or_for_none():
    first = {"w": noise(LARGE, 1), "by rows": noise(LARGE, 1)}
    async with job(SGD(lr=1), first) as ps:
        await ps.send_grad("w", embedding_gradient([]))
        await ps.send_grad("w", embedding_gradient([2, 0], 3), rows=[7, 8, 4000])
        await ps.send_grad("by rows", noise((2, 64)), [4000, 7])
        assert_same(*(await ps.get_params(first)).values())


@pytest.mark.parametrize("count", [1, 2])
async def test_a_missing_or_bad_gradient_is_named_and_changes_nothing(count, caplog):
    first, bad = {"w": noise(LARGE), "b": noise(3)}, noise(LARGE)
    bad[-1, -1] = np.nan
    async with job(SGD(lr=1), first, count) as ps:
        for kind, text, gradient in [
            (TypeError, "of 'w' is None.*backward", None),
            (MismatchError, r"shape \(4099, 64\), not \(5000, 64\)", embedding_gradient([1], 5000)),
            (MismatchError, "float32, not float64", embedding_gradient().double()),
            (ValueError, "of 'w' holds NaN", embedding_gradient() * np.inf),
            (ValueError, "of 'w' holds NaN", bad),
        ]:
            with pytest.raises(kind, match=text) as raised:
                await ps.send_grads({"b": noise(3), "w": gradient})
            assert type(raised.value) is kind
        for name, values in (await ps.get_params(first)).items():
            assert_same(values, first[name])
    assert "nobody awaited" not in caplog.text


@pytest.mark.parametrize("base", [0, 2**62])
def test_repeated_rows_are_added_in_the_order_in_which_they_come(base):
    rows, gradient = np.random.default_rng(0).integers(9, size=500), noise((500, 3))
    expected = np.zeros((9, 3), "f4")
    np.add.at(expected, rows, gradient)
    distinct, sums = add_up_rows(rows + base, gradient, np.empty_like(gradient))
    assert_same(distinct, np.arange(9) + base)
    assert_same(sums, expected)
