# Whether the kernel's single copy beats the two copies through a stage.
#
# That depends on the processor, on which caches the cores share and on the size of the arrays'
# pages, and in a virtual machine it changes. So it is measured, for each kind of collective and
# power of two of its size. It decides only how bytes are copied, and never what they are.

cdef enum:
    USES_PER_TRIAL = 128


cdef inline int pull_class(size_t nbytes) noexcept:
    cdef int index = 0
    while index < PULL_CLASSES - 1 and nbytes >= <size_t>SMALLEST_PULL << (index + 1):
        index += 1
    return index


cdef inline bint advises_pull(uint32_t advice, size_t nbytes) noexcept:
    return nbytes >= SMALLEST_PULL and advice >> pull_class(nbytes) & 1


@cython.final
cdef class PullGauge:
    cdef inline uint32_t advice_for(self, int kind) noexcept:
        return self.advice[kind - KIND_BROADCAST]

    cdef inline void start(self, int kind, size_t nbytes) noexcept:
        self.kind, self.nbytes, self.started = kind - KIND_BROADCAST, nbytes, aio_now()

    cdef void stop(self) noexcept:
        """The copying that was started, as advised, has finished."""
        if self.nbytes < SMALLEST_PULL:
            return
        cdef int index = pull_class(self.nbytes)
        cdef PullCosts* costs = &self.costs[self.kind][index]
        cdef bint pulled = self.advice[self.kind] >> index & 1
        cdef uint64_t picoseconds = (aio_now() - self.started) * 1000
        cdef uint32_t cost = min(picoseconds // self.nbytes, <uint64_t>1 << 24)
        # The lesser of two, since the first finds cold caches and either may be interrupted.
        if costs.previous:
            costs.latest[pulled] = min(cost, costs.previous)
        costs.uses += 1
        cdef uint32_t in_cycle = costs.uses % USES_PER_TRIAL
        cdef bint pulls = pulled
        if in_cycle == 2:
            pulls = not pulled  # a trial of the other way, for two uses
        elif costs.previous and costs.latest[1]:
            pulls = 10 * costs.latest[1] < 9 * costs.latest[0]
        costs.previous = max(cost, 1) if pulls == pulled else 0
        self.advice[self.kind] ^= (pulls != pulled) << index
