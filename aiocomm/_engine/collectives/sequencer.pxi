# Runs a communicator's collectives one at a time, in the order of the calls.


@cython.final
cdef class CoroutineCollective(InlineTask):
    cdef int conclude(self, State state, outcome) except -1:
        self.coroutine = None
        return self.sequencer.conclude(self, state, outcome)


cdef class Sequencer:
    """From the number `revoked_from` on, collectives fail. `supervisor` is a GroupSupervisor."""

    def __cinit__(self, Scheduler scheduler not None, supervisor, *args):
        self.scheduler = scheduler
        self.supervisor = supervisor
        self.stagings = {}
        self.reproducible = scheduler.options.reproducible
        self.collectives = Queue.__new__(Queue)
        self.revoked_from = UINT64_MAX
        timeout = scheduler.options.timeout
        self.timeout = UINT64_MAX if timeout is None else int(min(timeout * 1e9, 1e18))

    @property
    def current_number(self):
        """The collective that is under way, or else the next."""
        if self.running is not None:  # it has left the queue while its failure is explained
            return self.running.order
        return self.next_number if self.collectives.first is None else self.collectives.first.order

    def start(self, coroutine, str name):
        cdef CoroutineCollective collective = CoroutineCollective.__new__(CoroutineCollective)
        collective.scheduler = self.scheduler
        collective.sequencer = self
        collective.coroutine = coroutine
        collective.label = name
        return self.enqueue(collective)

    cdef Request enqueue(self, Operation operation):
        operation.set_order(self.next_number)
        operation.note_start()
        self.next_number += 1
        if self.next_staging is not None:
            self.stagings[operation.order], self.next_staging = self.next_staging, None
        cdef Request request = new_request(self.scheduler, operation)
        enter_section()
        try:
            self.collectives.append(operation)
            self.scheduler.note_possible_delay()
            if operation.order >= self.revoked_from:
                self.fail_revoked()
            else:
                self.advance()
        finally:
            leave_section()
        return request

    cdef int advance(self) except -1:
        if self.advancing:
            return 0
        self.advancing = True
        try:
            while self.running is None and self.collectives.first is not None:
                self.running = <Operation>self.collectives.first
                self.started = self.scheduler.clock.now  # The callers have just read the clock.
                if self.timeout != UINT64_MAX and self.timer is None:
                    self.start_timer(self.timeout)
                if trace_spans != NULL:
                    self.running.trace(
                        SPAN_COLLECTIVE, self.running.name(), 0, self.running.order,
                        self.running.byte_count(),
                    )
                if self.stagings and self.running.order in self.stagings:
                    filled = self.stagings[self.running.order].filled()
                    filling = asyncio.wrap_future(filled, loop=self.scheduler.loop)
                    filling.add_done_callback(functools.partial(self.on_filled, self.running))
                else:
                    self.running.run()
        finally:
            self.advancing = False
        return 0

    @critical
    def on_filled(self, Operation operation, filling):
        error = filling.exception()
        if operation is not self.running or self.scheduler.forked:
            return
        if error is None:
            operation.run()
        else:
            operation.abort(error)

    cdef int conclude(self, Operation operation, State state, outcome) except -1:
        operation.leave()
        staging = self.stagings.pop(operation.order, None) if self.stagings else None
        if staging is not None and state == FINISHED:
            try:
                outcome = staging.land(outcome)
            except Exception as error:
                state, outcome = FAILED, error
        if state == FAILED:
            outcome = self.supervisor.on_failure(operation.order, outcome)
        elif state == CANCELLED:
            self.supervisor.on_cancel(operation.order)
        operation.settle(state, outcome)
        if operation is self.running:
            self.running = None
        if self.collectives.first is not None:
            self.scheduler.recent_time()
            return self.advance()
        idle = self.on_idle
        if idle is not None and not idle.done() and self.scheduler.can_wake(idle):
            idle.set_result(None)
        return 0

    def survey(self):
        """Each unfinished collective's name, number, size and time of call. Any thread may ask."""
        cdef Operation operation
        return [
            (operation.name(), operation.order, operation.byte_count(), operation.started)
            for operation in self.collectives.entries()
        ]

    def idle(self):
        """A future that is done once no collective is under way."""
        self.on_idle = self.scheduler.loop.create_future()
        if self.collectives.first is None:
            self.on_idle.set_result(None)
        return self.on_idle

    @critical
    def fail_revoked(self):
        cdef Operation operation
        cdef bint was_advancing = self.advancing
        self.advancing = True
        try:
            # Newest first, so that none is started by the end of the one ahead of it.
            for operation in reversed(self.collectives.entries()):
                if operation.order >= self.revoked_from and operation.queue is not None:
                    operation.abort(self.supervisor.error_for(operation.order))
        finally:
            self.advancing = was_advancing

    cdef int start_timer(self, uint64_t nanoseconds) except -1:
        self.timer = self.scheduler.loop.call_later(nanoseconds / 1e9, self.on_timer)
        return 0

    @critical
    def on_timer(self):
        self.timer = None
        if self.running is None or self.scheduler.forked:
            return
        cdef uint64_t elapsed = aio_now() - self.started
        if elapsed >= self.timeout:
            self.supervisor.on_deadline(self.running.order)
        else:
            self.start_timer(self.timeout - elapsed)

    def stop_timer(self):
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
