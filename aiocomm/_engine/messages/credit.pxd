@cython.final
cdef class Budget:
    cdef int64_t limit, endpoint_limit, message_limit
    cdef readonly uint64_t max_message_bytes
    cdef readonly int64_t committed, unread_bytes, unread_messages
    cdef Py_ssize_t windows
    cdef Queue starved  # the windows that wait for room under `limit`

    cdef inline int give_back(self, int64_t size) except -1


@cython.final
cdef class Window(Entry):
    cdef PeerLink peer
    cdef Budget budget
    cdef bint is_open
    cdef int64_t standing  # the credit that the peer keeps in hand
    cdef int64_t demand  # the credit that the peer's deferred sends need
    cdef int64_t granted, unread
    cdef int64_t granted_messages, unread_messages
    cdef int64_t matched_messages  # unread, but a receive or stream has them, so they hold up none
    cdef int64_t overhead
    cdef bint wants_full_credit

    cdef tuple open(self)
    cdef int close(self) except -1
    cdef inline int admit_message(self) except -1
    cdef inline void count_messages(self, int64_t change) noexcept
    cdef inline void count_matched(self, int64_t change) noexcept
    cdef inline void count_demand(self, uint64_t size, int sign) noexcept
    cdef int on_refund(self, uint64_t size) except -1
    cdef inline int take_credit(self, uint64_t size) except -1
    cdef inline bint has_room_for(self, int64_t size) noexcept
    cdef inline void hold(self, int64_t size) noexcept
    cdef inline int release(self, int64_t size) except -1
    cdef inline int replenish(self) except -1
    cdef int grant_what_is_due(self) except -1
