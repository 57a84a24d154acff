@cython.final
cdef class Publication(Operation):
    cdef Publisher publisher
    cdef Item item
    cdef object timer
    cdef bint is_out_of_patience


@cython.final
cdef class Publisher(Operation):
    cdef bint retains, is_closed
    cdef list subscribers
    cdef Item retained
    cdef Queue waiting  # the publications that no subscriber has been given yet
    cdef Publication lending  # the one that has been given out, and still borrows the user's memory

    cdef int add(self, Subscriber subscriber, bint skips) except -1
    cdef Request publish(self, Item item)
    cdef Subscriber laggard(self)
    cdef int give_out(self, Item item) except -1
    cdef bint needs_copy(self, Item item) except -1
    cdef bint copy(self, Item item, bint may_pause) except -1
    cdef bint is_worth_lending(self, Publication publication) except -1
    cdef bint end_lending(self, bint may_pause) except -1


@cython.final
cdef class Topic:
    cdef readonly str name
    cdef Publisher publisher
    cdef Pace pace
    cdef uint64_t max_item_bytes
    cdef dict topics  # the worker's open ones, by name


cdef Topic open_topic(Scheduler scheduler, dict topics, str name, bint retains,
                      uint64_t max_item_bytes)
