# A bound on the memory that the arguments of one handler's calls take.


@cython.final
cdef class CallAllowance:
    """Calls start while their arguments come to less than `limit` bytes.

    A call that passes `limit` by itself is large. One of those runs at a time, beside the others.
    `on_shortage` is called, inside the engine, when a call first has to wait after `rearm`.
    """

    def __cinit__(self, uint64_t limit, on_shortage):
        self.limit = limit
        self.on_shortage = on_shortage
        self.behind_large_call = Queue.__new__(Queue)

    def rearm(self):
        """Return whether a call may be waiting. If none is, the next one to wait is reported."""
        if not (self.is_spent() or self.behind_large_call.size):
            self.has_reported = False
        return self.has_reported

    cdef inline bint is_spent(self) noexcept:
        return self.held >= self.limit

    cdef inline bint admits(self, uint64_t size) noexcept:
        return size <= self.limit or not self.has_large_call

    cdef inline uint64_t take(self, uint64_t size) noexcept:
        """Returns what to give back."""
        if size > self.limit:
            self.has_large_call = True
            return UINT64_MAX
        self.held += size + CALL_OVERHEAD
        return size + CALL_OVERHEAD

    cdef inline void give_back(self, uint64_t charge) noexcept:
        if charge == UINT64_MAX:
            self.has_large_call = False
        else:
            self.held -= charge

    cdef int report_shortage(self) except -1:
        if not self.has_reported:
            self.has_reported = True
            self.on_shortage()
        return 0
