"""The C++ layer's own way of keeping a tensor's memory in place."""

import itertools

import numpy as np
import pytest
import torch

from aiocomm import StateError
from aiocomm._fast import check_unmoved, from_tensor
from aiocomm.torch import compiled

COUNT = 100_000
MOVES = {
    "grown": lambda tensor: tensor.resize_(10 * COUNT),
    "shared": lambda tensor: tensor.share_memory_(),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
}


def leased(tensor):
    return from_tensor(tensor, compiled.load().lend)


def counting():
    return torch.arange(COUNT, dtype=torch.float32)


def layout(array):
    return array.ctypes.data, array.dtype, array.shape, array.strides, array.flags.writeable


def owns_its_memory(tensor):
    try:
        tensor._lazy_clone()  # torch refuses this for memory that has any other owner.
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
def test_a_lease_gives_the_view_that_the_engine_would(dtype):
    whole = torch.ones(4, 5, 6, dtype=dtype)
    for tensor in whole, whole[1, 2, 3], whole.permute(2, 0, 1)[1:, ::2], whole[2].expand(3, 5, 6):
        assert compiled.load().lend(tensor) is not None
        expected = layout(from_tensor(tensor))
        assert layout(leased(tensor)) == expected


def test_other_memory_is_left_to_the_engine():
    on_loan = torch.ones(2)
    loan = from_tensor(on_loan)
    for tensor in (
        on_loan,
        torch.ones(2).share_memory_(),
        torch.from_numpy(np.ones(2)),
        torch.ones(2)._lazy_clone(),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(0),
    ):
        assert compiled.load().lend(tensor) is None
        assert leased(tensor).tolist() == tensor.tolist()
    assert loan.tolist() == [1, 1]


@pytest.mark.parametrize("size", [0, 4])
def test_a_tensor_whose_storage_has_shrunk_is_refused(size):
    tensor = counting()
    tensor.untyped_storage().resize_(size)
    with pytest.raises(TypeError):
        leased(tensor)


def test_a_tensor_owns_its_memory_again_afterwards():
    tensor = counting()
    views = [leased(tensor), leased(tensor[5:])]
    del views[0]
    assert not owns_its_memory(tensor)
    views[0][0] = -1
    del views[0]
    assert owns_its_memory(tensor) and tensor[5] == -1


@pytest.mark.parametrize("move", [None, *MOVES.values()], ids=["still", *MOVES])
def test_leases_and_loans_overlap_in_any_order(move):
    expected = counting().numpy()
    for takers in itertools.product([leased, from_tensor], repeat=3):
        for order in itertools.permutations(range(3)):
            tensor = counting()
            views = {number: take(tensor) for number, take in enumerate(takers)}
            del views[order[0]]
            if move:
                move(tensor)
            for number in order[1:]:
                reused = torch.zeros(COUNT)
                assert np.array_equal(views[number], expected) and not reused.any()
                if move:
                    with pytest.raises(StateError, match="resized or moved"):
                        check_unmoved(views[number])
                else:
                    check_unmoved(views[number])
                del views[number]
            assert move or np.array_equal(leased(tensor), expected)
            assert tensor.resize_(0).resize_(20 * COUNT).fill_(1)[-1] == 1
