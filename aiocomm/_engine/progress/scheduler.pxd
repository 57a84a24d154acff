cdef enum State:
    PENDING, FINISHED, FAILED, CANCELLED

# Work is counted in bytes copied, or in the number that could be copied in the same time.
cdef enum:
    TURN_BUDGET = 500 * MICROSECOND  # how long the engine works before other tasks get the loop
    EFFORT_OF_FRAME = 512
    EFFORT_OF_SYSTEM_CALL = 8 * KiB
    EFFORT_OF_BULK = 16 * KiB
    EFFORT_PER_CLOCK_READ = 32 * KiB


cdef class Runnable(Entry):
    cdef State state
    cdef bint is_runnable

    cdef int run(self) except -1
    cdef bint cancel(self) except -1
    cdef Pollable source(self)
    cdef bint is_open_ended(self) noexcept


cdef class Pollable:
    cdef Scheduler scheduler
    cdef bint active, is_being_polled
    cdef bint used  # since the last turn
    cdef uint64_t idle_since
    cdef bint in_process  # its peer needs this process's GIL, so spinning would only hold it up
    cdef bint loop_polls_it

    cdef int poll(self) except -1
    cdef bint arm(self) except -1
    cdef void disarm(self) noexcept
    cdef void before_spin(self) noexcept
    cdef bint has_news(self) noexcept
    cdef bint trim(self) except -1
    cdef int break_off(self, error) except -1


@cython.final
cdef class ScheduledTurn:
    cdef Scheduler scheduler


cdef class Scheduler(LoopBinding):
    cdef readonly bint closed
    cdef readonly Py_ssize_t unnoticed_requests  # nobody has awaited or released these
    cdef object spare_request
    cdef uint64_t next_order
    cdef public object on_possible_delay  # it is called once, and must then be set again

    cdef list active
    cdef object runnable
    cdef list dropped  # operations that finalizers have asked to cancel
    cdef Runnable inline_task  # the one that is running
    cdef set sleeping_tasks  # the inline tasks that wait for asyncio futures
    cdef bint turn_scheduled
    cdef Waiters waiters
    cdef bint is_resuming_tasks
    cdef bint woke_thread  # in this turn
    cdef bint reading_paused

    # The time budget of a turn.
    cdef aio_clock clock
    cdef uint64_t turn_started
    cdef size_t effort
    cdef bint overdue
    cdef bint task_is_busy  # a task has yielded only because its time was up

    # What spinning has lately achieved.
    cdef Patience patience
    cdef void* expected  # the work whose wait is free; it is only compared
    cdef uint64_t backoff_until, backoff
    cdef int yields_on_probation
    cdef int spin_misses, spins_to_skip
    cdef bint crowded  # other processes want this core

    cdef void close(self) noexcept
    cdef inline uint64_t take_order(self) noexcept
    cdef inline void count_unnoticed(self, Py_ssize_t change) noexcept
    cdef inline int note_possible_delay(self) except -1
    cdef inline void set_spare_request(self, request) noexcept

    @cython.final
    cdef bint check_overdue(self) except -1
    cdef inline bint spend(self, size_t effort) except -1
    cdef inline uint64_t recent_time(self) noexcept
    cdef inline void pause_reading(self) noexcept

    cdef inline bint task_must_yield(self) except -1
    cdef inline Waiter waiter_for_task(self)
    cdef inline int wake_task(self, Waiter waiter) except -1
    cdef int wake_thread(self, future) except -1
    cdef inline bint has_woken_anyone(self) noexcept

    @cython.final
    cdef int resume_tasks(self) except -1
    cdef inline void note_wait_ended(self, Runnable work) noexcept
    cdef inline void set_inline_task(self, Runnable task) noexcept
    cdef inline int set_sleeping(self, Runnable task, bint is_sleeping) except -1

    cdef inline int schedule_turn(self) except -1
    cdef inline int activate(self, Pollable source) except -1

    @cython.final
    cdef int wake(self, Pollable source) except -1

    @cython.final
    cdef int make_runnable(self, Runnable work) except -1
    cdef int unschedule(self, Runnable work) except -1
    cdef int cancel_soon(self, Runnable work) except -1
    cdef inline int reap(self) except -1

    cdef inline int poll(self, Pollable source) except -1

    @cython.final
    cdef int run_ready(self) except -1

    @cython.final
    cdef int poll_active(self, bint from_loop) except -1

    @cython.final
    cdef int poll_if_few(self, Pollable source) except -1

    @cython.final
    cdef int turn(self) except -1

    @cython.final
    cdef int arm_idle(self) except -1
    cdef inline bint may_spin(self, uint64_t now) noexcept

    @cython.final
    cdef void yield_processor(self, uint64_t now) noexcept

    @cython.final
    cdef int spin_in_await(self, Runnable awaited) except -1
    cdef bint spin_off_loop(self, Runnable awaited) except -1
    cdef inline int spin(self, Runnable awaited, Pollable source, uint64_t now, uint64_t patience,
                         bint shares_loop) except -1
