cdef enum:
    CALL_OVERHEAD = 4 * KiB


@cython.final
cdef class CallAllowance:
    cdef uint64_t limit, held
    cdef bint has_large_call
    cdef Queue behind_large_call  # the call queues whose first call is large too
    cdef object on_shortage
    cdef bint has_reported

    cdef inline bint is_spent(self) noexcept
    cdef inline bint admits(self, uint64_t size) noexcept
    cdef inline uint64_t take(self, uint64_t size) noexcept
    cdef inline void give_back(self, uint64_t charge) noexcept
    cdef int report_shortage(self) except -1
