@cython.final
cdef class StepMessage:
    cdef Operation operation  # None unless it is under way
    cdef const Step* step
    cdef Place place
    cdef Block room  # for bytes that cannot go from, or to, where they lie

    cdef char* room_for(self, size_t size) except NULL


@cython.final
cdef class StepMessages:
    cdef Group group
    cdef Workspace workspace
    cdef list slots
    cdef size_t used
    cdef Pollable awaited

    cdef inline int load(self) except -1
    cdef inline StepMessage slot(self, size_t number, uint64_t slice)
    cdef ssize_t send(self, const Step* step, uint64_t slice, uint64_t digest) except -1
    cdef int receive(self, const Step* step, uint64_t slice, uint64_t digest) except -1
    cdef bint arrived_or_wait(self, const Step* step, uint64_t slice, Operation waiter) except -1
    cdef int take(self, StepMessage message, Receive receive) except -1
    cdef int end(self) except -1
