# Takes this rank through the steps of its host's shared segment, which segment.h explains.

MAX_SEGMENT_RANKS = AIO_SEGMENT_MAX_RANKS
SEGMENT_FAN = AIO_SEGMENT_FAN
STAGE_BYTES = AIO_SEGMENT_STAGE
NOTE_BYTES = sizeof(aio_note)


def segment_memory_size(int ranks):
    return aio_segment_size(ranks)


@cython.final
cdef class SharedSegment(Pollable):
    """Takes over `bells`, an eventfd for each of the ranks on this host."""

    def __init__(self, Scheduler scheduler not None, MemoryMap memory not None, int rank,
                 list bells):
        if memory.size != aio_segment_size(len(bells)) or len(bells) > AIO_SEGMENT_MAX_RANKS:
            raise ValueError("the shared memory has the wrong size")
        self.scheduler = scheduler
        self.memory = memory
        self.steps.shared = <aio_segment*>memory.data
        self.steps.rank, self.steps.ranks = rank, len(bells)
        self.bells = bells
        scheduler.loop.add_reader(bells[rank], self.on_bell)

    @critical
    def close(self):
        """No collective may be under way."""
        if self.bells and not self.scheduler.forked:
            self.scheduler.loop.remove_reader(self.bells[self.steps.rank])
            self.steps.shared = NULL
            self.memory = self.waiter = None
        while self.bells:
            os.close(self.bells.pop())

    def on_bell(self):
        if self.bells:
            clear_doorbell(self.bells[self.steps.rank])
            self.scheduler.wake(self)

    cdef inline char* stage_of(self, int rank) noexcept:
        """What `rank` published in the step that has just passed."""
        return aio_steps_stage(&self.steps, rank, self.steps.step)

    cdef inline char* next_stage(self) noexcept:
        return aio_steps_stage(&self.steps, self.steps.rank, self.steps.step + 1)

    cdef inline char* profile_of(self, int rank) noexcept:
        return aio_steps_profile(&self.steps, rank, self.steps.step)

    cdef inline char* next_profile(self) noexcept:
        return aio_steps_profile(&self.steps, self.steps.rank, self.steps.step + 1)

    cdef inline void copy_for_peers(self, char* to, const char* source, size_t length) noexcept:
        if length >= AIO_GAUGED_BYTES:
            aio_copy_for_peer(&self.gauge, to, source, length)
        else:
            aio_copy(to, source, length, 0)

    cdef inline int publish(self, aio_summary own) except -1:
        cdef int rank, author = aio_steps_publish(&self.steps, own)
        for rank in range(self.steps.ranks if author >= 0 else 0):
            if aio_steps_take_sleeper(&self.steps, rank, author):
                ring_doorbell(self.bells[rank])
        return 0

    cdef inline bint passed_or_wait(self, Runnable waiter) except -1:
        """Whether all ranks have published. If not, `waiter` is run when they have."""
        if aio_steps_passed(&self.steps):
            return True
        self.waiter = waiter
        self.scheduler.activate(self)
        return False

    cdef inline void stop_waiting(self) noexcept:
        self.waiter = None

    cdef bint has_news(self) noexcept:
        return self.waiter is not None and aio_steps_passed(&self.steps)

    cdef int poll(self) except -1:
        if not self.has_news():
            return False
        cdef Runnable waiter = self.waiter
        self.waiter = None
        waiter.run()
        return True

    cdef bint arm(self) except -1:
        if self.waiter is None:
            return True
        if not aio_steps_passed(&self.steps) and aio_steps_sleep(&self.steps):
            return True
        self.disarm()
        return False

    cdef void disarm(self) noexcept:
        if self.steps.shared != NULL:
            aio_steps_wake(&self.steps)
