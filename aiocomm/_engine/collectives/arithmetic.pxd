@cython.final
cdef class Arithmetic:
    cdef readonly Reduction reduction
    cdef readonly cnp.ndarray array
    cdef readonly Operand source, target
    cdef object result_array, out
    cdef bint gives_scalar, gives_python_scalar, gives_tensor
    cdef size_t rows, row_bytes  # if each rank gets a part of the result

    cdef inline int prepare(self, x, op, int codec) except -1
    cpdef cnp.ndarray check_out(self, out, cnp.ndarray like)
    cpdef aim(self, out, cnp.ndarray like)
    cpdef aim_at_part(self, out, int rank, int size)
    cdef inline size_t part(self, size_t rank, size_t size, size_t* start) noexcept
    cdef inline void sign(self, Signature* signature) noexcept
    cdef inline bint is_in_place(self) noexcept
    cpdef result(self)
