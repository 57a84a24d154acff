cdef enum:
    SMALLEST_PULL = 32 * KiB
    PULL_CLASSES = 16
    PULL_KINDS = KIND_ALLTOALL - KIND_BROADCAST + 1

cdef struct PullCosts:
    uint32_t latest[2]  # picoseconds a byte, through the stages and by the kernel
    uint32_t previous, uses


@cython.final
cdef class PullGauge:
    cdef PullCosts costs[PULL_KINDS][PULL_CLASSES]
    cdef uint32_t advice[PULL_KINDS]  # a bit for each class, set to pull next time
    cdef uint64_t started
    cdef size_t nbytes
    cdef int kind

    cdef inline uint32_t advice_for(self, int kind) noexcept
    cdef inline void start(self, int kind, size_t nbytes) noexcept
    cdef void stop(self) noexcept


cdef bint advises_pull(uint32_t advice, size_t nbytes) noexcept
