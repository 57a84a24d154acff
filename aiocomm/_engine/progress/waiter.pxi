# What a task sleeps on while it awaits a request.
#
# An asyncio future would give each task that it wakes a callback of its own on the loop, which
# costs more than a small message. The scheduler resumes a whole batch of these from one callback.

cdef object TASK_TYPE = asyncio.Task


@cython.final
@cython.freelist(256)
cdef class Waiter:
    """A future, as far as the task that sleeps on it needs one. Its result is always None."""

    def __repr__(self):
        return f"<Waiter {('pending', 'finished', 'cancelled')[<int>self.sleep]}>"

    @cython.binding(False)
    def add_done_callback(self, callback, *, context=None):
        if context is None:
            context = contextvars.copy_context()
        if self.sleep != SLEEPING:
            self.get_loop().call_soon(callback, self, context=context)
        elif self.callback is None and self.more_callbacks is None:
            self.callback, self.context = callback, context
        else:
            self.more_callbacks = [*(self.more_callbacks or ()), (callback, context)]

    def remove_done_callback(self, callback):
        cdef list before = self.more_callbacks or []
        if self.sleep != SLEEPING:
            return 0
        if self.callback is not None:
            before.insert(0, (self.callback, self.context))
        self.callback = self.context = None
        self.more_callbacks = [entry for entry in before if entry[0] != callback]
        return len(before) - len(self.more_callbacks)

    def done(self):
        return self.sleep != SLEEPING

    def cancelled(self):
        return self.sleep == INTERRUPTED

    def cancel(self, msg=None):
        if self.sleep != SLEEPING:
            return False
        self.sleep = INTERRUPTED
        self.cancel_message = msg
        self.schedule_callbacks()
        return True

    def result(self):
        if self.sleep == SLEEPING:
            raise asyncio.InvalidStateError("the request is still pending")
        if self.sleep == INTERRUPTED:
            if self.cancel_message is None:
                raise asyncio.CancelledError()
            raise asyncio.CancelledError(self.cancel_message)

    def exception(self):
        return self.result()

    cdef int schedule_callbacks(self) except -1:
        """Leave the callbacks to the loop, as an asyncio future does."""
        callback, context, more_callbacks = self.callback, self.context, self.more_callbacks
        self.callback = self.context = self.more_callbacks = None
        if callback is not None:
            self.get_loop().call_soon(callback, self, context=context)
        for callback, context in more_callbacks or ():
            self.get_loop().call_soon(callback, self, context=context)
        return 0

    cdef int run_callbacks(self, finished_future) except -1:
        """Resume the task. The loop must be running on this thread, with no current task."""
        callback, context = self.callback, self.context
        self.callback = self.context = None
        if self.more_callbacks is not None:
            self.schedule_callbacks()
        if callback is not None:
            PyContext_Enter(context)
            try:
                callback(finished_future if aio_is_task_wakeup(callback, TASK_TYPE) else self)
            finally:
                PyContext_Exit(context)
        return 0


@cython.final
cdef class Waiters:
    """Makes one loop's waiters, and keeps the woken ones in order until their tasks resume."""

    def __cinit__(self, loop):
        self.loop = loop
        if loop is not None:
            self.finished_future = loop.create_future()
            self.finished_future.set_result(None)
            self.loop_getter = self.finished_future.get_loop

    cdef inline Waiter make(self):
        """A waiter for an awaitable to yield to its task."""
        cdef Waiter waiter = Waiter.__new__(Waiter)
        waiter.get_loop = self.loop_getter
        waiter._asyncio_future_blocking = True
        return waiter

    cdef inline int wake(self, Waiter waiter) except -1:
        waiter.sleep = WOKEN
        if self.woken_count:
            self.last_woken.next_woken = waiter
        else:
            self.first_woken = waiter
        self.last_woken = waiter
        self.woken_count += 1
        return 0

    cdef inline Waiter pop_woken(self):
        cdef Waiter waiter = self.first_woken
        self.first_woken, waiter.next_woken = waiter.next_woken, None
        self.woken_count -= 1
        if self.woken_count == 0:
            self.last_woken = None
        return waiter

    cdef inline int resume_next(self) except -1:
        return self.pop_woken().run_callbacks(self.finished_future)

    cdef int hand_to_loop(self) except -1:
        """Give each task a callback of its own. A closed loop takes none, so they are dropped."""
        cdef Waiter waiter
        while self.woken_count:
            waiter = self.pop_woken()
            if not self.loop.is_closed():
                waiter.schedule_callbacks()
        return 0
