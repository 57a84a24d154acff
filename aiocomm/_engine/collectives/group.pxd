cpdef enum Traffic:
    MESSAGES = 0
    COLLECTIVE = 1
    CONTROL = 2


@cython.final
cdef class Route:
    cdef Channel channel
    cdef uint32_t first_context  # at the peer, which has one for each kind of traffic
    cdef object departure  # the error for messages, once the peer has closed this communicator


@cython.final
cdef class Group(Sequencer):
    cdef Engine engine
    cdef readonly int rank, size
    cdef readonly tuple contexts  # by Traffic
    cdef list routes
    cdef dict departures
    cdef public bint closed

    cpdef int check_rank(self, rank, str role) except -1
    cdef inline Route route(self, rank, str role)
    cdef Route find_route(self, int rank)
    cdef inline Mailbox mailbox(self, Traffic traffic, source)
    cpdef Request send(self, Traffic traffic, data, dest, tag, complete=*)
    cdef Request receive(self, Traffic traffic, Style style, buffer, source, tag, mask)
