cdef class Operation(Runnable):
    cdef Scheduler scheduler
    cdef object outcome
    cdef object waiter  # a task's Waiter, another thread's Future, or another Operation
    cdef PyObject* request  # not counted, so that the engine can tell when the user lets go
    cdef bint abandoned  # nobody will ask for the outcome, so a failure is logged
    cdef uint64_t started  # or 0, if it has not had to wait
    cdef uint64_t span  # in the trace, or 0

    cdef inline void note_start(self) noexcept
    cdef inline void forget_start(self) noexcept
    cdef int trace(self, SpanKind kind, str name, uint64_t peer, uint64_t number,
                   uint64_t size) except -1
    cdef inline void end_trace(self, State state) noexcept
    cdef uint64_t byte_count(self) noexcept
    cdef inline void set_waiter(self, waiter) noexcept
    cdef inline void set_request(self, PyObject* request) noexcept
    cdef inline void set_abandoned(self, bint abandoned) noexcept
    cdef inline int finish(self, result) except -1
    cdef inline int fail(self, error) except -1
    cdef int settle(self, State state, outcome) except -1
    cdef int report_failure(self) except -1
    cdef str name(self)
    cdef int abort(self, error) except -1
    cdef int abandon(self) except -1
    cdef object claim(self)
    cdef int recycle(self) except -1


cdef object fresh_copy(error)
cdef Operation ended_operation(Scheduler scheduler, State state, outcome)
