cimport cython
cimport numpy as cnp

# The same as aio_reduce_fn. It is spelt out so that the engine does not depend on the headers.
ctypedef void (*fold_function)(
    void *out, void *copy, const void **inputs, int n_inputs, size_t count, int divisor
) noexcept nogil


@cython.final
cdef class Reduction:
    cdef fold_function fold
    cdef readonly str op
    cdef readonly int op_code
    cdef readonly cnp.dtype dtype
    cdef readonly int type_code
    cdef readonly Py_ssize_t itemsize
    cdef readonly bint averages, is_half
    cdef bint divides


cpdef Reduction find_reduction(dtype, op)
