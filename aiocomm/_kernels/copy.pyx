"""Copying and comparing large blocks. The engine calls the copy kernel through a pointer."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcmp

cdef extern from "copy_bulk.h" nogil:
    void aio_copy_bulk(char* to, const char* source, size_t length, int past_cache)


cdef copy_function bulk_copy_kernel() noexcept:
    return aio_copy_bulk


cdef class Bytes:
    """A hold on the memory of a contiguous array."""

    cdef Py_buffer view

    def __cinit__(self, array):
        PyObject_GetBuffer(array, &self.view, PyBUF_SIMPLE)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


def address_of(array):
    return <size_t>Bytes(array).view.buf


def have_same_bytes(first, second):
    cdef Bytes left = Bytes(first), right = Bytes(second)
    cdef bint are_same = left.view.len == right.view.len
    if are_same:
        with nogil:
            are_same = memcmp(left.view.buf, right.view.buf, left.view.len) == 0
    return are_same
