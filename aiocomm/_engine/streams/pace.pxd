@cython.final
cdef class Pace:
    cdef uint64_t quick_items, left_at

    cdef inline bint is_in_burst(self, Scheduler scheduler) noexcept
    cdef inline void note_return(self, Scheduler scheduler, bint must_wait) noexcept
