@cython.final
cdef class Item:
    cdef Payload payload
    cdef uint64_t size
    cdef object filling  # a future, if a device is still filling the payload
    cdef bint is_borrowed  # the payload lies in memory that the user may change
    cdef bint is_in_burst
    cdef Block copy
    cdef size_t copied

    cdef inline void note_filled(self) noexcept
    cdef bint copy_payload(self, Scheduler scheduler, bint may_pause) except -1


cdef Item encode_item(Scheduler scheduler, Pace pace, data, bint may_attach)
