cdef class CommunicatorBase:
    cdef public Engine _engine
    cdef public Group _group
    cdef public PlanExecutor _executor
    cdef public object _renumber  # puts this communicator's ranks into an error about the job's
    cdef uint64_t next_look  # before this time, `grow()` takes it that nobody waits

    cdef inline bint usable(self) noexcept
    cdef inline Request renumbered(self, Request request)
    cdef inline Request combine(self, int kind, x, op, int root, out)
    cdef inline Request exchange(self, int kind, data, root, out)
