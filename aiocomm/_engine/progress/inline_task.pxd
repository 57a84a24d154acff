cdef class InlineTask(Operation):
    cdef object coroutine
    cdef object future  # the asyncio future that it waits on
    cdef object timer
    cdef object interruption  # thrown in at its next step
    cdef bint running
    cdef str label

    cdef int conclude(self, State state, outcome) except -1


cdef InlineTask new_inline_task(Scheduler scheduler, coroutine, str label)
cdef Request start_inline_task(Scheduler scheduler, coroutine, str label, timeout, make_error)
