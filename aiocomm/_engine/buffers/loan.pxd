cdef dict loans


@cython.final
cdef class Loan:
    cdef object storage, keeper, internals, key
    cdef size_t address, size
    cdef bint is_frozen

    cdef bint has_moved(self) except -1
    cdef inline char* field(self, storage, size_t offset) except NULL
    cdef int copy_field(self, to, source, size_t offset, size_t size) except -1
    cdef int begin(self) except -1


cdef object view_torch_tensor(tensor)
cdef object view_lease(tensor, tuple lent)
cdef PyObject* loan_behind(owner) noexcept
cdef bint has_moved(owner) except -1
cpdef int check_unmoved(owner) except -1
