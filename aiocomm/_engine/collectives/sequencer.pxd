@cython.final
cdef class CoroutineCollective(InlineTask):
    cdef Sequencer sequencer


cdef class Sequencer:
    cdef Scheduler scheduler
    cdef readonly object supervisor
    cdef bint reproducible

    cdef Queue collectives
    cdef readonly uint64_t next_number
    cdef public uint64_t revoked_from
    cdef Operation running
    cdef bint advancing
    cdef readonly uint64_t started  # when the one that is running began
    cdef uint64_t timeout
    cdef object timer
    cdef object on_idle
    cdef public object next_staging  # for the collective that is about to start
    cdef dict stagings  # by number

    cdef Request enqueue(self, Operation operation)
    cdef int advance(self) except -1
    cdef int conclude(self, Operation operation, State state, outcome) except -1
    cdef int start_timer(self, uint64_t nanoseconds) except -1
