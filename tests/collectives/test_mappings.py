"""`allreduce` and `reduce` of a mapping."""

import re
import types

import numpy as np
import pytest

from aiocomm import AbortedError, MismatchError
from tests.collectives.worlds import errors, every_placement, one_loop, outcomes, results, world

pytestmark = one_loop


def metrics(factor):
    grads = [np.arange(100_000.0)[::2] * factor, (np.full((2, 3), factor, ">f4"), np.ones(0))]
    return {"loss": 0.5 * factor, "n": factor, 7: np.float32(factor), "grads": grads, "none": {}}


@every_placement
async def test_a_mapping_is_reduced_whatever_the_order_of_its_keys(placement):
    async with world(3, placement) as comms:
        inputs = [
            metrics(1),
            dict(reversed(metrics(2).items())),
            types.MappingProxyType(metrics(3)),
        ]
        found = await results(comm.allreduce(inputs[comm.rank]) for comm in comms)
        *others, at_root = await results(comm.reduce(inputs[comm.rank], 2) for comm in comms)
        assert others == [None, None]
        for total in *found, at_root:
            np.testing.assert_equal(total, metrics(6))
            assert [type(total[key]) for key in ("loss", "n", 7)] == [float, int, np.float32]
            assert type(total["grads"][1]) is tuple
        assert list(found[1]) == list(inputs[1])
        np.testing.assert_equal(inputs[0], metrics(1))
        assert await results(comm.allreduce({}) for comm in comms) == [{}] * 3


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        (
            lambda comm: comm.allreduce({"a": 1}),
            'as x["a"], rank 0 passed float64[], rank 1 int64[]',
        ),
        (lambda comm: comm.allreduce({"b": 1.0}), "rank 1 nothing"),
        (lambda comm: comm.allreduce({"a": 1.0}, "max"), "as op, rank 0 passed 'sum'"),
        (lambda comm: comm.allreduce(1.0), "called allreduce of a mapping"),
        (lambda comm: comm.reduce({"a": 1.0}), "called reduce of a mapping"),
    ],
)
async def test_mappings_that_differ_are_a_mismatch_that_names_the_place(transport, other, phrase):
    async with world(2, transport) as (first, second):
        await errors([first.allreduce({"a": 1.0}), other(second)], MismatchError, phrase)


async def test_a_bad_mapping_raises_at_the_call_and_spoils_nothing():
    async with world(1) as [comm]:
        with pytest.raises(TypeError, match=re.escape('at x["a"][0]: cannot reduce a str')):
            comm.allreduce({"a": ["1"]})
        with pytest.raises(TypeError, match=re.escape('at x["n"]')):
            comm.allreduce({"n": 1}, "avg")
        with pytest.raises(TypeError, match="takes no out"):
            comm.allreduce({}, out={})
        assert await comm.allreduce({"n": 1}) == {"n": 1}


async def test_cancelling_the_reduction_of_a_mapping_aborts_it_everywhere(transport):
    async with world(2, transport) as (first, second):
        first.allreduce(metrics(1)).cancel()
        [error] = await outcomes([second.allreduce(metrics(1))])
        assert isinstance(error, AbortedError)
