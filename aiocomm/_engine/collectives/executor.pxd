@cython.final
cdef class Run(Operation):
    cdef PlanExecutor executor
    cdef int kind  # of its algorithm, which for `split` is not the one in its signature
    cdef Signature signature
    cdef Arithmetic arithmetic
    cdef ExchangePlan plan
    cdef bint is_collective  # false: a part of one, awaited by its coroutine
    cdef State cut_state  # how it ends, if it was stopped from inside one of its own steps
    cdef object cut_outcome
    # For `grow()`, which is an allreduce of one flag unless that turns out to be set.
    cdef bint flag
    cdef object make_sequel
    cdef InlineTask sequel

    cdef int start_sequel(self) except -1
    cdef int follow_sequel(self) except -1
    cdef int stop(self, State state, outcome) except -1
    cdef int end(self, State state, outcome) except -1


@cython.final
cdef class PlanExecutor:
    cdef Group group
    cdef Scheduler scheduler
    cdef Schedules schedules
    cdef Workspace workspace
    cdef StepMessages messages
    cdef StallTimer stall_timer
    cdef SharedSegment segment
    cdef PullGauge pull_gauge  # on rank 0, which advises the others
    cdef Run spare
    cdef Arithmetic flag
    cdef bint is_one_host, may_pull, may_map

    # The run that is under way.
    cdef Run current
    cdef uint64_t runs, digest
    cdef Phase phase
    cdef Schedule schedule
    cdef uint64_t iteration
    cdef size_t position
    cdef aio_summary note  # for the next step of the segment
    cdef bint has_published, is_advancing

    cdef inline Run new_run(self, int kind, uint32_t root, Arithmetic arithmetic,
                            ExchangePlan plan)
    cdef inline Request start_collective(self, int kind, uint32_t root, Arithmetic arithmetic,
                                         ExchangePlan plan)
    cdef inline Request start_grow(self, bint flag, make_sequel)
    cdef int begin(self, Run run) except -1
    cdef int load(self, Phase phase, size_t total) except -1
    cdef bint load_next(self) except -1
    cdef bint advance(self) except -1
    cdef inline ssize_t perform(self, const Step* step, uint64_t slice) except -3
    cdef inline int publish(self) except -1
    cdef ssize_t synchronise(self) except -3
    cdef int raise_mismatch(self) except -1
    cdef int finish(self) except -1
