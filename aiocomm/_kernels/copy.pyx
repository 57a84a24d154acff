"""Copying and comparing large blocks. The engine calls the copy kernel through a pointer."""

cimport cython
from libc.string cimport memcmp

cdef extern from "copy_bulk.h" nogil:
    void aio_copy_bulk(char* to, const char* source, size_t length, int past_cache)


cdef copy_function bulk_copy_kernel() noexcept:
    return aio_copy_bulk


@cython.boundscheck(False)
def have_same_bytes(const unsigned char[::1] first, const unsigned char[::1] second):
    cdef size_t length = first.shape[0]
    cdef bint are_same = length == <size_t>second.shape[0]
    if are_same and length:
        with nogil:
            are_same = memcmp(&first[0], &second[0], length) == 0
    return are_same
