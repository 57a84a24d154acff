cdef enum Sleep:
    SLEEPING, WOKEN, INTERRUPTED


@cython.final
cdef class Waiter:
    cdef readonly object get_loop  # shared, since a method would be bound anew for each wait
    cdef Sleep sleep
    cdef object callback, context  # the task's
    cdef list more_callbacks  # each with its context
    cdef object cancel_message
    cdef Waiter next_woken
    cdef public bint _asyncio_future_blocking  # `asyncio.isfuture` documents it

    cdef int schedule_callbacks(self) except -1
    cdef int run_callbacks(self, finished_future) except -1


@cython.final
cdef class Waiters:
    cdef object loop, loop_getter, finished_future
    cdef Waiter first_woken, last_woken
    cdef Py_ssize_t woken_count

    cdef inline Waiter make(self)
    cdef inline int wake(self, Waiter waiter) except -1
    cdef inline Waiter pop_woken(self)
    cdef inline int resume_next(self) except -1
    cdef int hand_to_loop(self) except -1
