# Ranks that differ in their calls may each wait for a message that the others never send. So a rank
# that has waited for a while compares signatures with a neighbour, at no cost to the usual case.

cdef enum:
    STALL_TIME = 20 * MILLISECOND


@cython.final
cdef class StallTimer:
    """Calls `on_stall` once for a run that is still waiting after one or two intervals."""

    def __cinit__(self, Scheduler scheduler, on_stall):
        self.scheduler = scheduler
        self.on_stall = on_stall

    cdef inline int watch(self, uint64_t run) except -1:
        """That run is waiting, or with 0, none is."""
        self.waiting = run
        if run == 0 or run == self.reported:
            return 0
        # An exception from a signal handler can make asyncio drop the timer as it is about to run.
        if self.timer is None or self.scheduler.clock.now > self.started + 50 * STALL_TIME:
            self.start()
        return 0

    cdef int start(self) except -1:
        self.stop()
        self.timed, self.started = self.waiting, aio_now()
        self.timer = self.scheduler.loop.call_later(STALL_TIME / 1e9, self.on_timer)
        return 0

    cdef int stop(self) except -1:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        return 0

    @critical
    def on_timer(self):
        self.timer = None
        if self.waiting == 0 or self.scheduler.forked:
            return
        if self.waiting != self.timed:
            self.start()
        else:
            self.reported = self.waiting
            self.on_stall()
