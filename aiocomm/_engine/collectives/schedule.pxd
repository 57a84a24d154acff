# aiocomm/collectives/algorithms/plan.py says what these mean.

cpdef enum Action:
    COPY, FOLD
    SEND, RECEIVE, SEND_RECORDS, RECEIVE_RECORDS, WAIT
    SHOW_RECORD, READ_RECORD, PUBLISH, SYNC
    MAP_INPUTS, EXPOSE, PULL

cpdef enum Space:
    NOTHING, INPUT, OUTPUT, OUTGOING, INCOMING, SCRATCH, OWN_STAGE, STAGE, PEER_INPUT, RECORD

cpdef enum When:
    EVERY, FIRST, LAST

cpdef enum Phase:
    OPENING, COPYING, MAPPING, READING, READING_IN_PLACE

cdef struct Region:
    Space space
    int index, part
    bint holds_all_parts
    size_t first, count, blocks, origin, place

cdef struct Step:
    Action action
    When when
    uint32_t lag
    int peer, channel, divisor
    size_t message, messages
    Region* regions
    size_t region_count
    int* records
    size_t record_count


@cython.final
cdef class Schedule:
    cdef uint64_t key
    cdef Step* steps
    cdef size_t length
    cdef size_t slice_bytes, scratch_bytes, riding_bytes
    cdef size_t depth, messages, records
    cdef bint slices_parts
    cdef const void** fold_inputs
    cdef list memory

    cdef void* allocate(self, size_t size) except NULL
    cdef int compile(self, Step* step, source) except -1


@cython.final
cdef class Schedules:
    cdef object planner
    cdef dict known
    cdef list recent

    cdef inline Schedule find(self, int kind, uint32_t root, uint64_t nbytes, Phase phase,
                              bint is_half)
