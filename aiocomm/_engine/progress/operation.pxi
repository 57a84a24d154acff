# The engine's record of work in progress. The user holds it through a Request.


cdef object fresh_copy(error):
    # One error may fail many operations, and raising the same object would chain their tracebacks.
    try:
        duplicate = copy.copy(error)
    except Exception:
        return error  # its constructor does not take its own `args`
    duplicate.__cause__ = error.__cause__
    duplicate.__suppress_context__ = True
    return duplicate.with_traceback(error.__traceback__)


cdef class Operation(Runnable):
    cdef inline void set_waiter(self, waiter) noexcept:
        self.waiter = waiter

    cdef inline void set_request(self, PyObject* request) noexcept:
        self.request = request

    cdef inline void set_abandoned(self, bint abandoned) noexcept:
        self.abandoned = abandoned

    cdef inline void note_start(self) noexcept:
        self.started = self.scheduler.recent_time()

    cdef inline void forget_start(self) noexcept:
        self.started = 0

    cdef int trace(self, SpanKind kind, str name, uint64_t peer, uint64_t number,
                   uint64_t size) except -1:
        """Open its span, which lasts until it is settled. The process must be traced."""
        self.end_trace(CANCELLED)
        cdef uint64_t start = self.started if kind == SPAN_SEND or kind == SPAN_RECEIVE else 0
        self.span = open_span(
            kind, name, start or aio_now(), self.scheduler.uid, peer, number, size
        )
        return 0

    cdef inline void end_trace(self, State state) noexcept:
        if self.span:
            close_span(self.span, state)
            self.span = 0

    cdef uint64_t byte_count(self) noexcept:
        """How much data this side puts into a collective."""
        return 0

    cdef inline int finish(self, result) except -1:
        return self.settle(FINISHED, result)

    cdef inline int fail(self, error) except -1:
        return self.settle(FAILED, error)

    cdef int settle(self, State state, outcome) except -1:
        if self.state != PENDING:
            return 0
        self.state = state
        self.outcome = outcome
        self.end_trace(state)
        if state == FAILED and self.abandoned:
            self.report_failure()
        if self.waiter is not None:
            waiter, self.waiter = self.waiter, None
            if type(waiter) is Waiter:
                self.scheduler.wake_task(<Waiter>waiter)
            elif isinstance(waiter, Operation):
                self.scheduler.make_runnable(<Operation>waiter)
            elif not waiter.done():
                self.scheduler.wake_thread(waiter)
        return 0

    cdef int report_failure(self) except -1:
        # When a loop ends, the worker logs one warning for everything that was cut off.
        if not self.scheduler.has_left_loop:
            log.warning("a %s that nobody awaited failed: %s", self.name(), self.outcome)
        return 0

    cdef str name(self):
        return type(self).__name__.lower()

    cdef bint cancel(self) except -1:
        """Returns whether it took effect. Either way, the user's buffer is no longer in use."""
        if self.state != PENDING:
            return False
        self.leave()
        self.settle(CANCELLED, None)
        return True

    cdef int abort(self, error) except -1:
        """Stop wherever it is, and fail with `error`. Only collectives are stopped this way."""
        raise NotImplementedError

    cdef int abandon(self) except -1:
        """Nobody will ask for the outcome. This may run in a finalizer, so it changes no queue."""
        self.abandoned = True
        if self.state == FAILED:
            self.report_failure()
        return 0

    cdef object claim(self):
        """The result of a finished operation."""
        return self.outcome

    cdef int recycle(self) except -1:
        """Its result has been claimed, and cannot be asked for again."""
        return 0


cdef Operation ended_operation(Scheduler scheduler, State state, outcome):
    cdef Operation operation = Operation.__new__(Operation)
    operation.scheduler = scheduler
    operation.settle(state, outcome)
    return operation
