@cython.final
cdef class Promise(Operation):
    cdef object convert  # makes the result, for the first awaiter who claims it
    cdef object on_cancel
    cdef PeerLink peer

    cdef int conclude(self, State state, outcome) except -1
