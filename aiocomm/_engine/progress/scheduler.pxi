# Decides when to poll, spin and sleep, and shares the event loop with other tasks.
#
# A turn is one iteration of the event loop. Every pollable is either armed, so that the loop wakes
# the scheduler for it, or is in `active` with a turn scheduled. No timer backs that up.

cdef enum:
    BRIEF_TURN = 50 * MICROSECOND
    LONGEST_SPIN = 50 * MICROSECOND  # without progress, inside one await
    LONGEST_SPIN_OFF_LOOP = 5 * MILLISECOND  # Python's own interval for passing the GIL on
    SPIN_BEFORE_YIELD = 3 * MICROSECOND
    YIELD_THAT_SWITCHED = 2 * MICROSECOND
    YIELD_THAT_HURT = 2 * MILLISECOND
    YIELDS_ON_PROBATION = 32
    SHORTEST_BACKOFF = MILLISECOND
    LONGEST_BACKOFF = 64 * MILLISECOND
    LOOKS_PER_POLL = 32
    MAX_SPIN_MISSES = 6
    MAX_SPIN_SOURCES = 16

cdef enum SpinEnd:
    SPIN_SUCCEEDED, SPIN_RAN_OUT_OF_TIME, SPIN_FOUND_NOTHING


cdef class Runnable(Entry):
    """Work that the scheduler can continue, cancel and wait for."""

    cdef int run(self) except -1:
        """Go on, after `Scheduler.make_runnable`."""
        raise NotImplementedError

    cdef bint cancel(self) except -1:
        raise NotImplementedError

    cdef Pollable source(self):
        """Where progress will come from, if that is known."""
        return None

    cdef bint is_open_ended(self) noexcept:
        """Whether it waits for something that no peer has begun, and which may never come."""
        return False


cdef class Pollable:
    """Something that progress comes from: a link, or a communicator's shared segment."""

    cdef int poll(self) except -1:
        """Do what can be done now. Returns whether there was anything."""
        return 0

    cdef bint arm(self) except -1:
        """Arrange to be woken. Returns false if there is work after all."""
        return True

    cdef void disarm(self) noexcept:
        pass

    cdef void before_spin(self) noexcept:
        pass

    cdef bint has_news(self) noexcept:
        """False only if a poll would find nothing. It is much cheaper than a poll."""
        return True

    cdef bint trim(self) except -1:
        """Give back idle memory, after `Trimmer.add`. Returns false to be asked again."""
        return True

    cdef int break_off(self, error) except -1:
        """`error` ended a poll halfway, so what was being read or written cannot be trusted."""
        return 0


@cython.final
cdef class ScheduledTurn:
    """The callback for a turn.

    An exception from a signal handler can make asyncio drop the callback that was next. This one
    then schedules another in its place.
    """

    def __call__(self):
        cdef Scheduler scheduler = self.scheduler
        self.scheduler = None
        enter_section()
        try:
            scheduler.turn()
        finally:
            leave_section()
        scheduler.resume_tasks()

    def __del__(self):
        cdef ScheduledTurn replacement
        if self.scheduler is not None and not self.scheduler.forked:
            replacement = new_turn(self.scheduler)
            if not self.scheduler.call_from_finalizer(replacement):
                replacement.scheduler = None


cdef inline ScheduledTurn new_turn(Scheduler scheduler):
    cdef ScheduledTurn turn = ScheduledTurn.__new__(ScheduledTurn)
    turn.scheduler = scheduler
    return turn


cdef class Scheduler(LoopBinding):
    def __cinit__(self):
        self.active = []
        self.runnable = collections.deque()
        self.dropped = []
        self.sleeping_tasks = set()
        self.waiters = Waiters(None)
        self.patience = Patience(0)

    cdef int bind(self, options) except -1:
        self.patience = Patience(int(options.spin * 1e9))
        LoopBinding.bind(self, options)
        self.waiters = Waiters(self.loop)
        return 0

    cdef void close(self) noexcept:
        self.closed = True
        self.spare_request = None

    def leave_loop(self):
        """The loop will not run again. This thread takes over, to call `finish_tasks`."""
        self.thread = thread_id()
        self.turn_scheduled = self.has_left_loop = True
        self.waiters.hand_to_loop()

    @critical
    def finish_tasks(self):
        """Run the inline tasks that can go on, and cancel those that wait for the loop."""
        self.reap()
        while self.runnable or self.sleeping_tasks:
            if not self.run_ready():
                (<Runnable>self.sleeping_tasks.pop()).cancel()

    cdef inline uint64_t take_order(self) noexcept:
        """A number that sorts after those of all earlier operations and messages."""
        self.next_order += 1
        return self.next_order - 1

    cdef inline void count_unnoticed(self, Py_ssize_t change) noexcept:
        self.unnoticed_requests += change

    cdef inline int note_possible_delay(self) except -1:
        """An operation has started that deserves a warning if it takes too long."""
        if self.on_possible_delay is not None:
            callback, self.on_possible_delay = self.on_possible_delay, None
            callback()
        return 0

    cdef inline void set_spare_request(self, request) noexcept:
        self.spare_request = request

    # The time budget.

    @cython.final
    cdef bint check_overdue(self) except -1:
        cdef uint64_t now = aio_recent(&self.clock)
        self.effort = 0
        if self.turn_started == 0:
            # The budget is renewed by the next turn, which proves that other tasks have run.
            self.schedule_turn()
            self.turn_started = now
        self.overdue = now > self.turn_started + TURN_BUDGET
        return self.overdue

    cdef inline bint spend(self, size_t effort) except -1:
        """Count work that has been done. Returns whether it is time to stop."""
        self.effort += effort
        if effort >= EFFORT_OF_BULK:
            self.patience.note_bulk(effort)
        return self.check_overdue() if self.effort >= EFFORT_PER_CLOCK_READ else self.overdue

    cdef inline uint64_t recent_time(self) noexcept:
        return aio_recent(&self.clock)

    cdef inline void pause_reading(self) noexcept:
        """End the poll under way. What it would read next may yet get a buffer to land in."""
        self.reading_paused = True

    # Tasks.

    cdef inline bint task_must_yield(self) except -1:
        """Whether a task whose await is already complete should let other tasks run first."""
        if not self.check_overdue():
            return False
        self.task_is_busy |= self.inline_task is None
        return True

    cdef inline Waiter waiter_for_task(self):
        if not self.is_resuming_tasks:
            self.check_loop()
        return self.waiters.make()

    cdef inline int wake_task(self, Waiter waiter) except -1:
        if waiter.sleep != SLEEPING:
            return 0
        self.waiters.wake(waiter)
        return self.waiters.hand_to_loop() if self.has_left_loop else self.schedule_turn()

    cdef int wake_thread(self, future) except -1:
        self.woke_thread = True
        future.set_result(None)
        return 0

    cdef inline bint has_woken_anyone(self) noexcept:
        return self.waiters.woken_count or self.woke_thread

    @cython.final
    cdef int resume_tasks(self) except -1:
        """Run the woken tasks, from a callback of the loop, once no change of state is half done.

        A turn is scheduled while any is left, so an exception from one strands no other.
        """
        cdef Py_ssize_t due = self.waiters.woken_count
        cdef aio_suspension suspension
        if due == 0:
            return 0
        if self.loop.get_debug():
            return self.waiters.hand_to_loop()  # so that the loop names the tasks that are slow
        suspension = suspend_sections()
        self.is_resuming_tasks = True
        try:
            # Tasks that these wake may follow, for as long as the turn's time lasts.
            while self.waiters.woken_count and (due > 0 or not self.check_overdue()):
                due -= 1
                self.waiters.resume_next()
        finally:
            self.is_resuming_tasks = False
            resume_sections(suspension)
        return 0

    cdef inline void note_wait_ended(self, Runnable work) noexcept:
        if self.expected == <void*>work:
            self.expected = NULL
            self.patience.note_answer()

    cdef inline void set_inline_task(self, Runnable task) noexcept:
        self.inline_task = task

    cdef inline int set_sleeping(self, Runnable task, bint is_sleeping) except -1:
        if is_sleeping:
            self.sleeping_tasks.add(task)
        else:
            self.sleeping_tasks.discard(task)
        return 0

    # Scheduling.

    cdef inline int schedule_turn(self) except -1:
        if not self.turn_scheduled:
            if self.loop.is_closed():
                raise StateError("the worker's event loop is closed; make a new worker")
            require_section()
            self.loop.call_soon(new_turn(self))
            self.turn_scheduled = True
        return 0

    cdef inline int activate(self, Pollable source) except -1:
        source.used = True
        if not source.active:
            self.schedule_turn()
            source.active = True
            source.disarm()
            self.active.append(source)
        return 0

    @cython.final
    cdef int wake(self, Pollable source) except -1:
        """The loop saw `source` become ready."""
        if not source.active:
            self.patience.note_woken_after(aio_now() - source.idle_since)
        enter_section()
        try:
            self.activate(source)
            self.turn_started = 0
            self.overdue = False
            self.poll(source)
            self.run_ready()
        finally:
            leave_section()
        if self.waiters.woken_count and asyncio.current_task(self.loop) is None:
            self.resume_tasks()  # now, since the next turn would cost the answer a system call
        return 0

    @cython.final
    cdef int make_runnable(self, Runnable work) except -1:
        if not work.is_runnable:
            work.is_runnable = True
            self.runnable.append(work)
            self.schedule_turn()
        return 0

    cdef int unschedule(self, Runnable work) except -1:
        if work.is_runnable:
            self.runnable.remove(work)
            work.is_runnable = False
        return 0

    cdef int cancel_soon(self, Runnable work) except -1:
        """Cancel it at the next safe point. A finalizer may call this."""
        if not self.closed:
            self.dropped.append(work)
            if len(self.dropped) == 1:
                self.call_from_finalizer(self.reap_dropped)
        return 0

    cdef inline int reap(self) except -1:
        """Carry out the cancellations that `cancel_soon` has put off."""
        if PyList_GET_SIZE(self.dropped):
            self.reap_dropped()
        return 0

    @critical
    def reap_dropped(self):
        dropped, self.dropped = self.dropped, []
        if not self.forked:
            # Oldest first, so that what they give back keeps its order.
            for work in sorted(dropped, key=order_of):
                (<Runnable>work).cancel()

    # Polling.

    cdef inline int poll(self, Pollable source) except -1:
        if source.is_being_polled:
            return False  # a poll from within a poll would read the current frame a second time
        self.reap()
        self.reading_paused = False
        source.is_being_polled = True
        try:
            if not source.poll():
                return False
        except BaseException as error:
            source.break_off(error)
            raise
        finally:
            source.is_being_polled = False
        self.patience.note_progress()
        # It may have stopped early, holding frames for which no event will come.
        self.activate(source)
        return True

    @cython.final
    cdef int run_ready(self) except -1:
        cdef Runnable work
        cdef Py_ssize_t count = deque_length(<PyObject*>self.runnable)
        cdef bint any_ran = count > 0
        while count > 0 and self.runnable:
            count -= 1
            work = <Runnable>self.runnable.popleft()
            work.is_runnable = False
            work.run()
        return any_ran

    @cython.final
    cdef int poll_active(self, bint from_loop) except -1:
        cdef Py_ssize_t index = 0
        cdef Pollable source
        cdef bint progressed = False
        while index < PyList_GET_SIZE(self.active):
            source = <Pollable>self.active[index]
            if source.has_news() and not (from_loop and source.loop_polls_it):
                progressed |= self.poll(source)
            index += 1
        return progressed

    @cython.final
    cdef int poll_if_few(self, Pollable source) except -1:
        """Poll everything active if that is cheap, and otherwise only `source`, if any."""
        if PyList_GET_SIZE(self.active) <= MAX_SPIN_SOURCES:
            return self.poll_active(False)
        return source is not None and self.poll(source)

    @cython.final
    cdef int turn(self) except -1:
        """Poll once in each turn of the loop, until everything has been idle for a while."""
        cdef bint progressed = False
        cdef uint64_t now
        if self.forked or self.has_left_loop:
            return 0
        # A busy task reads straight into its buffers. Reading ahead of it would copy twice.
        self.turn_started = aio_now() - (TURN_BUDGET - BRIEF_TURN if self.task_is_busy else 0)
        self.overdue = self.task_is_busy = self.woke_thread = False
        try:
            while self.poll_active(not progressed) | self.run_ready():
                progressed = True
                if self.has_woken_anyone() or self.check_overdue():
                    break
            self.arm_idle()
            if not self.active:
                self.patience.note_going_to_sleep()
            elif not (progressed or self.waiters.woken_count) and self.patience.window:
                now = aio_now()
                self.patience.note_idle(now)
                self.yield_processor(now)
        finally:
            self.turn_started = 0
            self.overdue = self.turn_scheduled = False
            if self.active or self.runnable or self.waiters.woken_count:
                self.schedule_turn()
        return 0

    @cython.final
    cdef int arm_idle(self) except -1:
        cdef uint64_t now = aio_now()
        cdef uint64_t window = self.patience.window if self.may_spin(now) else 0
        cdef Py_ssize_t index, kept = 0
        cdef Pollable source
        for index in range(len(self.active)):
            source = <Pollable>self.active[index]
            if source.used:
                source.used = False
                source.idle_since = now
            if now - source.idle_since >= window and source.arm():
                source.active = False
            else:
                self.active[kept] = source
                kept += 1
        del self.active[kept:]
        return 0

    # Spinning.

    cdef inline bint may_spin(self, uint64_t now) noexcept:
        return now >= self.backoff_until and self.patience.may_spin(now)

    @cython.final
    cdef void yield_processor(self, uint64_t now) noexcept:
        if now < self.backoff_until:
            return
        yield_to_other_processes()
        cdef uint64_t away = aio_now() - now
        self.crowded = away > YIELD_THAT_SWITCHED
        if away <= YIELD_THAT_HURT:
            self.yields_on_probation -= self.yields_on_probation > 0
            return
        # Another process keeps the core for whole time slices. Sleeping would get it back sooner,
        # so stop spinning for a while, and for longer if it goes on. One such loss among many
        # yields is more likely a hypervisor's doing, and sleeping would make that worse.
        if self.yields_on_probation:
            if now - self.backoff_until > LONGEST_BACKOFF:
                self.backoff = SHORTEST_BACKOFF
            else:
                self.backoff = min(4 * self.backoff, <uint64_t>LONGEST_BACKOFF)
            self.backoff_until = now + away + self.backoff
        self.yields_on_probation = YIELDS_ON_PROBATION

    @cython.final
    cdef int spin_in_await(self, Runnable awaited) except -1:
        """Spin briefly before a task sleeps, but only while that has been paying off."""
        cdef Pollable source = awaited.source()
        cdef uint64_t patience = min(self.patience.limit, <uint64_t>LONGEST_SPIN)
        cdef int ending
        if source is not None:
            self.activate(source)
        if not awaited.is_open_ended():
            self.expected = <void*>awaited
            self.patience.expect_answer(self.recent_time())
        if self.has_woken_anyone():
            return 0  # they have work to do, and the peer may be waiting for just that
        if self.spins_to_skip > 0:
            self.spins_to_skip -= 1
            return 0
        if patience == 0 or (source is not None and source.in_process) or self.check_overdue():
            return 0
        if not self.may_spin(self.clock.now):
            return 0
        if source is not None:
            source.before_spin()
        self.patience.note_idle(self.clock.now)
        ending = self.spin(awaited, source, self.clock.now, patience, True)
        if ending == SPIN_SUCCEEDED:
            self.spin_misses = 0
        elif ending == SPIN_FOUND_NOTHING:
            self.spin_misses = min(self.spin_misses + 1, <int>MAX_SPIN_MISSES)
            self.spins_to_skip = (1 << (self.spin_misses - 1)) - 1
        return 0

    cdef bint spin_off_loop(self, Runnable awaited) except -1:
        """Do the stopped loop's work while `awaited` progresses. Returns whether it has ended."""
        try:
            return SPIN_SUCCEEDED == self.spin(awaited, None, aio_now(), self.patience.limit, False)
        finally:
            self.turn_started = 0
            self.overdue = False

    cdef inline int spin(self, Runnable awaited, Pollable source, uint64_t now, uint64_t patience,
                         bint shares_loop) except -1:
        """Busy-wait until `awaited` ends, or nothing has happened for `patience`. Gives a SpinEnd.

        With `shares_loop`, other tasks are waiting, so it also stops when the turn's time is up.
        """
        cdef uint64_t idle_since = now
        cdef uint64_t deadline = (
            self.turn_started + TURN_BUDGET if shares_loop else now + LONGEST_SPIN_OFF_LOOP
        )
        cdef bint progressed
        while True:
            if source is not None and not self.crowded:
                for _ in range(LOOKS_PER_POLL):
                    if source.has_news():
                        break
                    aio_relax()
            if shares_loop:
                progressed = self.poll_if_few(source)
            else:
                self.turn_started = now
                self.overdue = False
                progressed = self.poll_active(False)
            if awaited.state == PENDING or not shares_loop:
                progressed |= self.run_ready()
            if awaited.state != PENDING:
                return SPIN_SUCCEEDED
            now = aio_now()
            if now > deadline or (shares_loop and self.has_woken_anyone()):
                return SPIN_RAN_OUT_OF_TIME
            self.patience.note_idle(now)
            if progressed:
                idle_since = now
            elif now - idle_since > patience:
                return SPIN_FOUND_NOTHING
            elif self.crowded or now - idle_since > SPIN_BEFORE_YIELD:
                self.yield_processor(now)
                if not shares_loop:
                    now = aio_now()  # The next turn's time starts after the yield.
            elif source is None:
                aio_relax()
