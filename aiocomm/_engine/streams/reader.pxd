cdef class Stream:
    cdef Inlet inlet

    cdef int close(self) except -1


@cython.final
cdef class Subscription(Stream):
    pass


cdef Stream reader_of(Inlet inlet, bint is_subscription)
