"""The kernels agree with Python's integers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from aiocomm._kernels import fixed_point

at_each_width = pytest.mark.parametrize(("is_wide", "bits"), [(False, 62), (True, 125)])


def integers_in(words, is_wide):
    size = 8 << is_wide
    data = words.tobytes()
    return [
        int.from_bytes(data[start : start + size], "little", signed=True)
        for start in range(0, len(data), size)
    ]


@at_each_width
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_numbers_of_every_magnitude_are_rounded_and_come_back(is_wide, bits, dtype):
    random = np.random.default_rng(bits)
    values = random.uniform(-1, 1, 3001) * 2.0 ** random.integers(-4, bits, 3001)
    values = np.append(values, [0, 0.5, -1.5, 2**31, -(2.0**bits), 2.0**bits]).astype(dtype)
    words, back = np.empty(values.size << is_wide, np.uint64), np.empty_like(values)
    assert fixed_point.encode(values, 1, 2.0**bits, words, is_wide)
    assert integers_in(words, is_wide) == [round(float(value)) for value in values]
    fixed_point.decode(words, is_wide, 4, back)
    assert_allclose(back, np.rint(values) / 4, 0, 0)


@at_each_width
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -1e300, 1000.0001])
def test_a_value_beyond_the_bound_is_noticed_anywhere(is_wide, bits, bad):
    for position in 0, 17, 36:
        values = np.full(37, -1000.0)
        values[position] = bad
        assert not fixed_point.encode(values, 2, 2000, np.empty(37 << is_wide, np.uint64), is_wide)


def test_wide_numbers_carry_and_borrow():
    total, term = np.random.default_rng(0).integers(0, 2**64, (2, 200), np.uint64)
    before = total.copy()
    pairs = zip(integers_in(total, True), integers_in(term, True), strict=True)
    expected = [(one + other + 2**127) % 2**128 - 2**127 for one, other in pairs]
    fixed_point.add_wide(total, term, False)
    assert integers_in(total, True) == expected
    fixed_point.add_wide(total, term, True)
    assert (total == before).all()
