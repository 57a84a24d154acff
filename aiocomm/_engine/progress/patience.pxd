@cython.final
cdef class Patience:
    cdef uint64_t limit  # the `spin` option
    cdef uint64_t window  # how long to poll before sleeping; less while waits have been long
    cdef bint is_rationed

    cdef int64_t credit  # the time that may yet go on spinning
    cdef bint has_credit
    cdef uint64_t funded_at, began_at, looked_at, rewarded_at
    cdef bint is_spinning
    cdef uint64_t free_until

    cdef inline bint may_spin(self, uint64_t now) noexcept
    cdef inline void earn(self, uint64_t amount) noexcept
    cdef inline void note_idle(self, uint64_t now) noexcept
    cdef inline void note_progress(self) noexcept
    cdef inline void note_going_to_sleep(self) noexcept
    cdef inline void note_woken_after(self, uint64_t wait) noexcept
    cdef inline void widen_window(self, uint64_t wait) noexcept
    cdef inline void note_bulk(self, size_t size) noexcept
    cdef inline void expect_answer(self, uint64_t now) noexcept
    cdef inline void note_answer(self) noexcept
