@cython.final
cdef class Subscriber(Outlet):
    cdef Runnable topic
    cdef list members  # the topic's subscribers
    cdef bint skips
    cdef bint is_ending  # the topic is closed

    cdef object backlog
    cdef uint64_t backlog_bytes
    cdef Item item  # the one that `send` is for
    cdef uint64_t dropped  # since the peer was last told
    cdef bint has_asked_for_room

    cdef int join(self, Runnable topic, list members, bint skips) except -1
    cdef inline bint holds_back(self) noexcept
    cdef inline bint holds(self, Item item) except -1
    cdef inline bint is_due_a_poll(self) noexcept
    cdef int deliver(self, Item item) except -1
    cdef int send_backlog(self) except -1
    cdef inline int send_item(self, Item item) except -1
    cdef int use_copy_of(self, Item item) except -1
    cdef int end_after_backlog(self) except -1
