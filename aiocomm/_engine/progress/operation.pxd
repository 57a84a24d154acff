cdef class Operation(Runnable):
    cdef Scheduler scheduler
    cdef object outcome
    cdef object waiter  # a task's Waiter, another thread's Future, or another Operation
    cdef PyObject* request  # not counted, so that the engine can tell when the user lets go
    cdef bint abandoned  # nobody will ask for the outcome, so a failure is logged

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
