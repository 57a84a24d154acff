@cython.final
cdef class StreamTable:
    cdef Sender sender
    cdef Receiver receiver
    cdef Allowance allowance
    cdef dict outlets  # by number
    cdef uint32_t last_number

    cdef uint32_t unused_number(self) except 0
    cdef bint is_free_for_peer(self, uint32_t number) except -1
    cdef Inlet open_inlet(self, uint32_t number, int share, bint skips)
    cdef int open_outlet(self, Outlet outlet, uint32_t number, int64_t items,
                         int64_t size) except -1
    cdef int on_frame(self, Header* header) except -1
    cdef int stop_sending(self) except -1
    cdef int stop_receiving(self, error, bint drop_unread) except -1


cdef inline uint32_t upload_of(uint32_t number) noexcept:
    """A caller gives each call an even number, for its results. Its upload has the next."""
    return number + 1
