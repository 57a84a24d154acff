cdef enum:
    TIME_BUCKETS = 23


@cython.final
cdef class Handler:
    cdef readonly str name
    cdef object function
    cdef object context  # the context variables at registration
    cdef Py_ssize_t limit
    cdef readonly Py_ssize_t running
    cdef readonly uint64_t errors, nanoseconds
    cdef uint64_t times[TIME_BUCKETS]
    # Remote memory's own. A caller's next call waits until this one's reply has left.
    cdef readonly bint is_serial
    cdef CallAllowance allowance
    cdef Queue ready  # the call queues whose first call may start

    cdef inline void count_call(self, uint64_t nanoseconds) noexcept
    cdef inline void count_error(self) noexcept
    cdef int start_calls(self) except -1
    cdef CallQueue next_within_allowance(self)


@cython.final
cdef class CallQueue(Entry):
    cdef Handler handler
    cdef Queue waiting
    cdef Invocation blocker  # a call that the next must not overtake

    cdef inline int mark_if_ready(self) except -1
    cdef int proceed_past(self, Invocation invocation) except -1


@cython.final
cdef class Dispatcher:
    cdef Scheduler scheduler
    cdef readonly dict handlers  # by the code of their name
    cdef Handler unknown
    cdef bint is_closing
    cdef dict topics  # by name
    cdef public object run_async, run_subscription, run_upload


@cython.final
cdef class Callee(Consumer):
    cdef Dispatcher dispatcher
    cdef Sender sender
    cdef StreamTable streams
    cdef dict queues  # by handler
    cdef dict invocations  # by tag
    cdef Py_ssize_t unanswered  # calls whose handler has started, and whose reply has not left

    cdef inline bint can_reply(self) noexcept
    cdef inline Operation send_reply(self, list answer, uint64_t tag)
    cdef int cancel(self, uint64_t tag) except -1
    cdef int cancel_all(self) except -1


@cython.final
cdef class Invocation(Operation):
    cdef Callee callee
    cdef PeerLink peer
    cdef CallQueue calls
    cdef InboundMessage message
    cdef Receive receive
    cdef object task
    cdef Inlet upload
    cdef Outlet results
    cdef Operation send
    cdef object result  # kept until the reply has left, which its owner can tell by its death
    cdef uint64_t charge  # to the handler's allowance
    cdef bint is_unwanted, has_run, is_running, sends_result

    cdef int start(self) except -1
    cdef int invoke(self, Receive receive) except -1
    cdef inline void note_run(self) noexcept
    cdef int run_handler(self, list call) except -1
    cdef int watch(self, task) except -1
    cdef int cancel_task(self) except -1
    cdef int open_streams(self, Terms terms, list call) except -1
    cdef int subscribe(self, Terms terms) except -1
    cdef int reply_with_result(self, result) except -1
    cdef int reply_with_error(self, error, bint with_traceback) except -1
    cdef int reply(self, list answer) except -1
    cdef int on_reply_done(self) except -1
    cdef int on_reply_failed(self, error) except -1
    cdef inline int return_charge(self) except -1
    cdef int end(self) except -1
