@cython.final
cdef class SendRecv(Operation):
    cdef Operation send, receive  # either may be None
    cdef object out
    cdef bint is_split  # abandoned, so that each half goes its own way

    cdef bint cancel_halves(self) except -1


cdef Request start_sendrecv(Group group, data, dest, source, tag, out)
cdef object apart_from(data, out, int codec)
