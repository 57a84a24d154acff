cdef enum Sleep:
    SLEEPING, WOKEN, INTERRUPTED


@cython.final
cdef class Waiter:
    cdef object loop
    cdef Sleep sleep
    cdef object callback, context  # the task's
    cdef list more_callbacks  # each with its context
    cdef object cancel_message
    cdef Waiter next_woken
    cdef public bint _asyncio_future_blocking  # `asyncio.isfuture` documents it

    cdef int schedule_callbacks(self) except -1
    cdef int run_callbacks(self) except -1


@cython.final
cdef class WokenTasks:
    cdef Waiter first, last
    cdef Py_ssize_t count

    cdef inline int add(self, Waiter waiter) except -1
    cdef inline Waiter pop(self)
    cdef int hand_to_loop(self) except -1


cdef Waiter new_waiter(loop)
