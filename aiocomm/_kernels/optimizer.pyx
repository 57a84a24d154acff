"""The parameter server's work on each element. These check only what memory safety needs."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

import math

import numpy as np

cnp.import_array()

cdef extern from "optimizer_steps.h" nogil:
    cdef enum aio_rule:
        pass

    cdef enum aio_parameter_type:
        pass

    ctypedef struct aio_optimizer:
        aio_rule rule
        double lr, weight_decay, shrink, gain, correction, eps
        double decay[2]
        bint maximize, nesterov
        void* values
        void* state[3]

    void aio_optimizer_step(
        const aio_optimizer* step, aio_parameter_type type, const void* gradient,
        const int64_t* rows, size_t count, size_t width,
    )
    void aio_take_rows(
        char* out, const char* table, const int64_t* rows, size_t count, size_t row_size
    )
    bint aio_all_finite_float(const void* values, size_t count)
    bint aio_all_finite_double(const void* values, size_t count)


# In the order of the enums in optimizer_steps.h.
cdef tuple STEP_RULES = ("SGD", "Adagrad", "Adadelta", "Adam")
cdef tuple STATES_BY_RULE = ((0, 1), (1,), (2,), (2, 3))
PARAMETER_DTYPES = tuple(map(np.dtype, "f4 f8 i4 u4 i8 u8".split()))

cdef object FLOAT32 = np.dtype("f4"), FLOAT64 = np.dtype("f8"), ROW_NUMBER = np.dtype("i8")


cdef char* plain_memory(cnp.ndarray array, dtype, Py_ssize_t size, bint writable) except NULL:
    if array is None or (<object>array).dtype != dtype or cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"expected {size} elements of {dtype}")
    if not (cnp.PyArray_ISCARRAY(array) if writable else cnp.PyArray_ISCARRAY_RO(array)):
        raise ValueError("expected an aligned, C-contiguous array, and a writable one to update")
    return cnp.PyArray_BYTES(array)


def rows_ascend_below(rows, int64_t limit):
    """Whether the int64 `rows` are distinct, in order, and in `range(limit)`."""
    cdef Py_ssize_t count = len(rows), index
    cdef const int64_t* numbers = <int64_t*>plain_memory(rows, ROW_NUMBER, count, False)
    cdef int64_t last = -1
    for index in range(count):
        if numbers[index] <= last:
            return False
        last = numbers[index]
    return last < limit


def rows_lie_below(rows, int64_t limit):
    """Whether the int64 `rows`, of any shape, are all in `range(limit)`."""
    cdef Py_ssize_t count = rows.size, index
    cdef const int64_t* numbers = <int64_t*>plain_memory(rows, ROW_NUMBER, count, False)
    cdef bint is_outside = False
    for index in range(count):
        is_outside |= <uint64_t>numbers[index] >= <uint64_t>limit
    return not is_outside


def take_rows(values, rows, out):
    """Copy `values[rows]` to `out`."""
    if not rows_lie_below(rows, len(values)):
        raise IndexError("expected rows that are in range")
    cdef size_t count = rows.size, width = math.prod(values.shape[1:])
    cdef size_t row_size = width * values.itemsize
    cdef const int64_t* numbers = <int64_t*>cnp.PyArray_DATA(rows)
    cdef char* table = plain_memory(values, values.dtype, values.size, False)
    cdef char* target = plain_memory(out, values.dtype, count * width, True)
    with nogil:
        aio_take_rows(target, table, numbers, count, row_size)


def all_finite(array):
    """Whether a float32 or float64 array is free of NaN and infinity."""
    cdef bint is_single = array.dtype == FLOAT32, answer
    cdef size_t count = array.size
    cdef char* data = plain_memory(array, FLOAT32 if is_single else FLOAT64, count, False)
    with nogil:
        if is_single:
            answer = aio_all_finite_float(data, count)
        else:
            answer = aio_all_finite_double(data, count)
    return answer


def optimizer_step(
    str rule, values, state, gradient, rows, *, double lr, double weight_decay=0, double shrink=0,
    decay=(0, 0), double gain=1, double correction=1, double eps=0, bint maximize=False,
    bint nesterov=False,
):
    """Update `values` and the arrays in `state`, whole or at `rows`. See optimizer_steps.h."""
    cdef aio_optimizer step
    cdef int slot, rule_code = STEP_RULES.index(rule)
    cdef aio_parameter_type kind = <aio_parameter_type><int>PARAMETER_DTYPES.index(values.dtype)
    cdef size_t size = values.size, count = 1, width = size
    cdef const int64_t* numbers = NULL
    cdef tuple arrays = tuple(state)
    real = FLOAT32 if values.dtype == FLOAT32 else FLOAT64
    if len(arrays) not in STATES_BY_RULE[rule_code]:
        raise ValueError(f"{rule} cannot have {len(arrays)} arrays of state")
    if rows is not None:
        if not rows_ascend_below(rows, len(values)):
            raise IndexError("expected distinct rows, in order and in range")
        numbers = <int64_t*>cnp.PyArray_DATA(rows)
        count, width = len(rows), size // (<size_t>len(values) or 1)
    cdef char* source = plain_memory(gradient, real, count * width, False)
    step.values = plain_memory(values, values.dtype, size, True)
    for slot in range(3):
        step.state[slot] = NULL
        if slot < len(arrays):
            step.state[slot] = plain_memory(arrays[slot], real, size, True)
    step.rule = <aio_rule>rule_code
    step.lr, step.weight_decay, step.shrink, step.eps = lr, weight_decay, shrink, eps
    step.decay[0], step.decay[1] = decay
    step.gain, step.correction, step.maximize, step.nesterov = gain, correction, maximize, nesterov
    with nogil:
        aio_optimizer_step(&step, kind, source, numbers, count, width)


cdef inline void add_row(
    cython.floating* total, const cython.floating* row, size_t width
) noexcept nogil:
    cdef size_t index
    for index in range(width):
        total[index] += row[index]


cdef object stable_order(const int64_t* numbers, rows):
    """NumPy sorts plain numbers many times faster than indices, so each row carries its place."""
    cdef Py_ssize_t count = len(rows), index
    cdef int bits = int(count).bit_length()
    cdef int64_t seen = 0
    order = np.empty(count, ROW_NUMBER)
    cdef int64_t* keys = <int64_t*>cnp.PyArray_DATA(order)
    for index in range(count):
        seen |= numbers[index]
        keys[index] = <int64_t>(<uint64_t>numbers[index] << bits | index)
    if seen >> (63 - bits):
        return rows.argsort(kind="stable")
    order.sort()
    for index in range(count):
        keys[index] &= (<int64_t>1 << bits) - 1
    return order


def add_up_rows(rows, gradient, sums):
    """The distinct `rows` in order, and the sum of each one's gradients, added as they come.

    The sums are written to the start of `sums`, an array like `gradient`.
    """
    cdef Py_ssize_t count = len(rows), index, last = -1
    cdef bint is_single = gradient.dtype == FLOAT32
    cdef size_t width = math.prod(gradient.shape[1:]), size = width * gradient.itemsize
    cdef const int64_t* numbers = <int64_t*>plain_memory(rows, ROW_NUMBER, count, False)
    cdef char* source = plain_memory(
        gradient, FLOAT32 if is_single else FLOAT64, count * width, False
    )
    order = stable_order(numbers, rows)
    distinct = np.empty(count, ROW_NUMBER)
    cdef const int64_t* places = <int64_t*>cnp.PyArray_DATA(order)
    cdef int64_t* found = <int64_t*>cnp.PyArray_DATA(distinct)
    cdef char* target = plain_memory(sums, gradient.dtype, count * width, True)
    cdef char* row
    with nogil:
        for index in range(count):
            row = source + places[index] * size
            if last < 0 or found[last] != numbers[places[index]]:
                last += 1
                found[last] = numbers[places[index]]
                memcpy(target + last * size, row, size)
            elif is_single:
                add_row(<float*>(target + last * size), <float*>row, width)
            else:
                add_row(<double*>(target + last * size), <double*>row, width)
    return distinct[:last + 1], sums[:last + 1]
