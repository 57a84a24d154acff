# Coroutines that the engine steps itself. Unlike an asyncio task, an inline task starts inside the
# call, runs while its awaiter spins, and is not cancelled by asyncio when the loop shuts down.


cdef class InlineTask(Operation):
    """The coroutine may await this engine's requests and asyncio futures.

    It must not use `asyncio.timeout` or `current_task`, which bind to whichever task is polling.
    """

    cdef str name(self):
        return self.label

    cdef int run(self) except -1:
        cdef Scheduler scheduler = self.scheduler
        if self.coroutine is None:
            return 0
        if self.interruption is None and self.future is not None and not self.future.done():
            return 0  # woken by the request that an interruption cancelled
        cdef Runnable outer = scheduler.inline_task
        scheduler.set_inline_task(self)
        interruption, self.interruption = self.interruption, None
        self.running = True
        if self.future is not None:
            self.future = None
            scheduler.set_sleeping(self, False)
        try:
            if interruption is None:
                awaited = self.coroutine.send(None)
            else:
                awaited = self.coroutine.throw(interruption)
        except StopIteration as stop:
            return self.conclude(FINISHED, stop.value)
        except asyncio.CancelledError:
            return self.conclude(CANCELLED, None)
        except BaseException as error:
            self.conclude(FAILED, error)
            if isinstance(error, Exception):
                return 0
            raise
        finally:
            self.running = False
            scheduler.set_inline_task(outer)
        if awaited is None:
            scheduler.make_runnable(self)
        elif not isinstance(awaited, Operation):
            accept_yielded(awaited)
            awaited.add_done_callback(self.on_future_done)
            self.future = awaited
            scheduler.set_sleeping(self, True)
        if self.interruption is not None:
            self.interrupt(self.interruption)
        return 0

    cdef int conclude(self, State state, outcome) except -1:
        self.coroutine = None
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        return self.settle(state, outcome)

    @critical
    def on_future_done(self, future):
        if future is self.future and not self.scheduler.forked:
            self.run()

    @critical
    def interrupt(self, error):
        """Throw `error` into the coroutine now or, if it is running, when it next waits."""
        if self.coroutine is None:
            return
        self.interruption = error
        if self.running:
            return
        if self.future is not None:
            self.future.remove_done_callback(self.on_future_done)
            self.future.cancel()
        self.scheduler.unschedule(self)
        self.run()

    cdef int abort(self, error) except -1:
        self.interrupt(error)
        return 0

    def expire(self, make_error):
        if not self.scheduler.forked:
            self.interrupt(make_error())

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.interrupt(asyncio.CancelledError())
        return self.state == CANCELLED or self.running


cdef InlineTask new_inline_task(Scheduler scheduler, coroutine, str label):
    cdef InlineTask task = InlineTask.__new__(InlineTask)
    task.scheduler = scheduler
    task.coroutine = coroutine
    task.label = label
    return task


cdef Request start_inline_task(Scheduler scheduler, coroutine, str label, timeout, make_error):
    cdef InlineTask task = new_inline_task(scheduler, coroutine, label)
    request = new_request(scheduler, task)
    task.run()
    if timeout is not None and task.state == PENDING:
        task.timer = scheduler.loop.call_later(timeout, task.expire, make_error)
    return request
