# The user's handle on an Operation, and what happens when it is awaited, cancelled or dropped.

cdef object READY = object()


@cython.final
cdef class Request:
    """An operation that has started. Await it for its result.

    Leave its buffer alone until the await has ended, for whatever reason.
    """

    def __init__(self):
        raise TypeError("requests come from operations such as send and recv")

    def __del__(self):
        cdef Operation operation = self.operation
        if self.scheduler is None:
            return
        if operation is not None:
            operation.set_request(NULL)
            # An await that began may have broken off without claiming the result.
            if not self.noticed or (self.awaited and operation.state != FAILED):
                if not self.scheduler.forked:
                    abandon_in_section(operation)
        self.notice()

    __class_getitem__ = classmethod(types.GenericAlias)

    def __repr__(self):
        if self.operation is None:
            return "<Request send, finished>"
        state = ("pending", "finished", "failed", "cancelled")[self.operation.state]
        return f"<Request {self.operation.name()}, {state}>"

    def done(self):
        """Whether the operation has finished, failed or been cancelled."""
        return self.operation is None or self.operation.state != PENDING

    def result(self, timeout=None):
        """The result, as awaiting would give it; it can be asked for again.

        On the loop's thread the request must be done. Another thread blocks for up to `timeout`
        seconds; a `TimeoutError` there leaves the operation going.
        """
        if not self.scheduler.on_thread():
            return result_on_other_thread(self, timeout)
        if self.operation is not None and self.operation.state == PENDING:
            raise StateError("the request is not done; await it, as blocking would stop the loop")
        enter_section()
        try:
            return self.claim()
        finally:
            leave_section()

    def cancel(self):
        """Undo the operation, and say whether that was still possible.

        A cancelled receive has consumed nothing, and a cancelled send never arrives.
        """
        if not self.scheduler.on_thread():
            return self.scheduler.call_on_thread(self.cancel)
        enter_section()
        try:
            if self.operation is None or not self.operation.cancel():
                return False
        finally:
            leave_section()
        self.notice()
        return True

    def release(self):
        """Give up the result. A receive is cancelled; anything else goes on."""
        if self.scheduler.thread != thread_id():
            return self.scheduler.call_on_thread(self.release)
        if self.released:
            return
        self.notice()
        self.released = True
        if self.operation is not None:
            abandon_in_section(self.operation)
            if self.scheduler.on_thread():  # and not in a finalizer that has interrupted it
                self.scheduler.reap()

    cdef inline void notice(self) noexcept:
        if not self.noticed:
            self.noticed = True
            self.scheduler.count_unnoticed(-1)

    cdef inline void rewrite_errors_with(self, function) noexcept:
        self.rewrite_error = function

    cdef object claim(self):
        cdef Operation operation = self.operation
        self.notice()
        if self.released:
            raise StateError("the request was released, so it has no result")
        if operation is None:
            return None
        if operation.state == FINISHED:
            return operation.claim()
        if operation.state == FAILED:
            if self.rewrite_error is not None:
                raise self.rewrite_error(fresh_copy(operation.outcome))
            raise fresh_copy(operation.outcome)
        raise asyncio.CancelledError()

    cdef inline int recycle(self) except -1:
        """Keep it for reuse, since allocating is a third of the cost of a small message."""
        if self.scheduler.closed:
            return 0
        if self.operation is not None:
            self.operation.set_request(NULL)
            self.operation.recycle()
            self.operation = None
        self.released = True
        self.rewrite_error = None
        self.scheduler.set_spare_request(self)
        return 0

    cdef object next_wait(self):
        """What the awaiter should yield, or READY."""
        cdef Operation operation = self.operation
        cdef Scheduler scheduler = self.scheduler
        if not scheduler.on_thread():
            scheduler.check_usable()
            raise StateError("only the worker's own thread can await; here, call result(timeout)")
        self.notice()
        self.awaited = True
        if operation is not None and operation.state == PENDING and not self.released:
            if scheduler.inline_task is not None:
                operation.set_waiter(scheduler.inline_task)
                return operation
            if isinstance(operation.waiter, Operation) or (
                operation.waiter is not None and not operation.waiter.done()
            ):
                raise StateError("the request already has an awaiter")
            scheduler.spin_in_await(operation)
            if operation.state == PENDING:
                self.has_yielded = True
                operation.set_waiter(scheduler.waiter_for_task())
                return operation.waiter
        if not self.has_yielded and scheduler.task_must_yield():
            self.has_yielded = True
            return None
        self.has_yielded = False
        scheduler.note_wait_ended(operation)
        return READY

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        return next(self)  # through the slot that aio_install_await fills

    def send(self, value):
        return next(self)

    @critical
    def throw(self, error, value=None, traceback=None):
        cdef Operation operation = self.operation
        if operation is not None and operation.waiter is self.scheduler.inline_task:
            operation.set_waiter(None)  # that inline task is awake, and may now wait elsewhere
        if not self.scheduler.forked:
            self.cancel()
        self.notice()
        if self.scheduler.inline_task is not None:
            self.awaited = False  # the inline task reports its own end, so log nothing here
        elif operation is not None and operation.state == PENDING:
            operation.set_abandoned(True)
        if value is None:
            raise error
        raise value if isinstance(value, BaseException) else error(value)

    @critical
    def close(self):
        # The garbage collector closes coroutines, at any moment and on any thread.
        self.notice()
        if self.operation is not None and not self.scheduler.forked:
            if self.operation.state != FAILED:
                self.operation.abandon()
            if self.operation.state == PENDING:
                self.scheduler.cancel_soon(self.operation)


cdef int abandon_in_section(Operation operation) except -1:
    enter_section()
    try:
        return operation.abandon()
    finally:
        leave_section()


cdef object step_request(request, bint has_one_holder, int* finished):
    enter_section()
    try:
        waiting_for = (<Request>request).next_wait()
        if waiting_for is not READY:
            return waiting_for
        finished[0] = True
        result = (<Request>request).claim()
        if has_one_holder:
            (<Request>request).recycle()
        return result
    finally:
        leave_section()


aio_install_await(<PyTypeObject*>Request, step_request)


cdef inline Request new_request(Scheduler scheduler, Operation operation):
    cdef Request request
    if is_unheld(<PyObject*>scheduler.spare_request):
        request = <Request>scheduler.spare_request
        scheduler.set_spare_request(None)
        request.noticed = request.awaited = request.has_yielded = request.released = False
    else:
        request = Request.__new__(Request)
        request.scheduler = scheduler
    request.operation = operation
    scheduler.count_unnoticed(1)
    if operation is not None:
        operation.set_request(<PyObject*>request)
    return request


cdef Request request_of(Operation operation):
    """The user's handle on `operation`, or a new one if that is gone."""
    if operation.request != NULL:
        return <Request>operation.request
    cdef Request request = new_request(operation.scheduler, operation)
    request.notice()
    return request


cdef inline Operation operation_behind(Request request):
    """Take over a request that the engine started for itself. None means that it has finished."""
    request.notice()
    return request.operation


def watch_request(Request request):
    cdef Operation operation = request.operation
    future = concurrent.futures.Future()
    request.notice()
    if request.done() or request.released:
        future.set_result(None)
    elif operation.waiter is not None and not operation.waiter.done():
        raise StateError("the request already has an awaiter")
    else:
        operation.set_waiter(future)
    return future


def unwatch_request(Request request, future):
    future.cancel()
    if not request.done():
        request.noticed = False
        request.scheduler.count_unnoticed(1)


cdef object result_on_other_thread(Request request, timeout):
    cdef Scheduler scheduler = request.scheduler
    scheduler.check_other_thread()
    if request.operation is None:
        return request.claim()
    if not request.done():
        future = scheduler.call_on_thread(watch_request, (request,))
        try:
            scheduler.block_on(future, timeout)
        finally:
            if not future.done():  # also after a KeyboardInterrupt
                scheduler.call_on_thread(unwatch_request, (request, future))
        if future.cancelled() and not request.done():
            raise TimeoutError(f"the request was not done after {timeout} s; it goes on")
    return scheduler.call_on_thread(request.result)
