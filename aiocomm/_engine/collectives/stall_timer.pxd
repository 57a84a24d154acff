@cython.final
cdef class StallTimer:
    cdef Scheduler scheduler
    cdef object on_stall, timer
    cdef uint64_t waiting, timed, reported  # numbers of runs, or 0
    cdef uint64_t started

    cdef inline int watch(self, uint64_t run) except -1
    cdef int start(self) except -1
    cdef int stop(self) except -1
