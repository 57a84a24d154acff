cdef extern from "aiocomm/_engine/collectives/segment.h" nogil:
    enum: AIO_SEGMENT_MAX_RANKS, AIO_SEGMENT_FAN, AIO_SEGMENT_STAGE, AIO_DIGESTS_DIFFER
    ctypedef struct aio_summary:
        uint64_t digest
        uint32_t most, flags
    ctypedef struct aio_note:
        pass
    ctypedef struct aio_segment:
        pass
    ctypedef struct aio_steps:
        aio_segment* shared
        int rank, ranks
        uint64_t step
        aio_summary summary
    size_t aio_segment_size(int ranks)
    char* aio_steps_stage(const aio_steps* steps, int rank, uint64_t step)
    char* aio_steps_profile(const aio_steps* steps, int rank, uint64_t step)
    int aio_steps_publish(aio_steps* steps, aio_summary own)
    bint aio_steps_passed(aio_steps* steps)
    bint aio_steps_take_sleeper(aio_steps* steps, int sleeper, int author)
    bint aio_steps_sleep(aio_steps* steps)
    void aio_steps_wake(aio_steps* steps)


@cython.final
cdef class SharedSegment(Pollable):
    cdef MemoryMap memory
    cdef aio_steps steps
    cdef list bells
    cdef Runnable waiter
    cdef aio_gauge gauge
    cdef object __weakref__

    cdef inline char* stage_of(self, int rank) noexcept
    cdef inline char* next_stage(self) noexcept
    cdef inline char* profile_of(self, int rank) noexcept
    cdef inline char* next_profile(self) noexcept
    cdef inline void copy_for_peers(self, char* to, const char* source, size_t length) noexcept
    cdef inline int publish(self, aio_summary own) except -1
    cdef inline bint passed_or_wait(self, Runnable waiter) except -1
    cdef inline void stop_waiting(self) noexcept
