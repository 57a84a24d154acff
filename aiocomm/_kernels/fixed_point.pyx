"""Fixed-point numbers for secure aggregation, in words of 64 bits.

A narrow number is one word, and a wide one is two with the low word first. Both are in two's
complement.
"""

cimport cython
from libc.math cimport fabs, llrint
from libc.stdint cimport int64_t, uint64_t


cdef extern from *:
    ctypedef unsigned long long uint128_t "unsigned __int128"

cdef extern from "fixed_point_narrow.h":
    bint aio_encode_float(const float*, size_t, double, double, uint64_t*)
    bint aio_encode_double(const double*, size_t, double, double, uint64_t*)
    void aio_decode_float(const uint64_t*, size_t, double, float*)
    void aio_decode_double(const uint64_t*, size_t, double, double*)

cdef double TWO_TO_63 = 2.0 ** 63, TWO_TO_64 = 2.0 ** 64


cdef int check_sizes(Py_ssize_t count, Py_ssize_t words, bint is_wide) except -1:
    if words != count << is_wide:
        raise ValueError(f"{words} words cannot hold {count} numbers")
    return 0


@cython.boundscheck(False)
@cython.wraparound(False)
def encode(
    const cython.floating[::1] values, double scale, double bound, uint64_t[::1] words, bint is_wide
):
    cdef Py_ssize_t index, count = values.shape[0]
    cdef double scaled, inverse = 1 / TWO_TO_63
    cdef int64_t upper
    cdef uint128_t number
    check_sizes(count, words.shape[0], is_wide)
    if not 0 <= bound <= (TWO_TO_63 * TWO_TO_63 if is_wide else TWO_TO_63) / 2:
        raise ValueError("the bound is beyond the range of the words")
    if not is_wide:
        if cython.floating is float:
            return aio_encode_float(&values[0], count, scale, bound, &words[0])
        else:
            return aio_encode_double(&values[0], count, scale, bound, &words[0])
    for index in range(count):
        scaled = values[index] * scale
        if not fabs(scaled) <= bound:
            return False
        # Two exact conversions to int64 are much faster than one to 128 bits.
        upper = <int64_t>(scaled * inverse)
        number = (<uint128_t>upper << 63) + <uint128_t>llrint(scaled - upper * TWO_TO_63)
        words[2 * index], words[2 * index + 1] = <uint64_t>number, <uint64_t>(number >> 64)
    return True


@cython.boundscheck(False)
@cython.wraparound(False)
def decode(const uint64_t[::1] words, bint is_wide, double divisor, cython.floating[::1] values):
    cdef Py_ssize_t index, count = values.shape[0]
    cdef int64_t low, high
    check_sizes(count, words.shape[0], is_wide)
    if is_wide:
        for index in range(count):
            # With a signed low word, a small negative number keeps all its precision.
            low = <int64_t>words[2 * index]
            high = <int64_t>(words[2 * index + 1] + (low < 0))
            values[index] = (high * TWO_TO_64 + low) / divisor
    elif cython.floating is float:
        aio_decode_float(&words[0], count, divisor, &values[0])
    else:
        aio_decode_double(&words[0], count, divisor, &values[0])


@cython.boundscheck(False)
@cython.wraparound(False)
def add_wide(uint64_t[::1] total, const uint64_t[::1] term, bint subtracts):
    cdef Py_ssize_t index, count = total.shape[0] // 2
    cdef uint128_t number, other
    check_sizes(count, total.shape[0], True)
    check_sizes(count, term.shape[0], True)
    for index in range(count):
        number = <uint128_t>total[2 * index + 1] << 64 | total[2 * index]
        other = <uint128_t>term[2 * index + 1] << 64 | term[2 * index]
        number = number - other if subtracts else number + other
        total[2 * index], total[2 * index + 1] = <uint64_t>number, <uint64_t>(number >> 64)
