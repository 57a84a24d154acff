cdef object numpy_scalar

cdef bint is_builtin_value(data) noexcept
cpdef object as_array(data)
cdef size_t bytes_in(cnp.ndarray array) noexcept
cdef bint is_writable_array(data) noexcept
cdef object acquire_array(cnp.ndarray array, aio_span* span, Layout* layout)
cdef int check_can_hold(const aio_span* span) except -1
cdef object acquire(data, aio_span* span, Layout* layout, bint writable)
