cdef extern from "aiocomm/_engine/links/pickup.h" nogil:
    enum: AIO_PICKUP_CLOSED, AIO_PICKUP_FORBIDDEN
    ctypedef struct aio_pickup:
        pass
    uint64_t aio_pickup_position(uint64_t word)
    uint64_t aio_pickup_look(aio_pickup* pickup)
    void aio_pickup_open(aio_pickup* pickup, uint64_t position)
    uint64_t aio_pickup_close(aio_pickup* pickup)
    bint aio_pickup_is_open_at(aio_pickup* pickup, uint64_t position)
    bint aio_pickup_advance(aio_pickup* pickup, uint64_t position, uint64_t length, int flags)

cdef struct Extent:  # the payload of FRAME_PICKUP, whose `tag` is the mark
    uint64_t address
    uint64_t length
    uint64_t position
    uint64_t mark_address

cdef enum:
    FLAG_ONLY_IF_MATCHED = 1  # of FRAME_PICKUP


@cython.final
cdef class OutgoingPickup:
    cdef aio_pickup* shared
    cdef Extent extent
    cdef uint64_t mark
    cdef bint is_open, is_timed, is_forbidden
    cdef uint64_t word_at_tick
    cdef size_t ticks_left, short_ones
    cdef readonly uint64_t bytes_picked_up

    cdef bint wins_in_exchange(self, size_t length, bint is_crowded, aio_gauge* gauge) noexcept
    cdef void open(self, aio_pickup* shared, const char* data, size_t length,
                   bint is_timed) noexcept
    cdef bint outlasts_tick(self) noexcept
    cdef inline bint is_over(self) noexcept
    cdef size_t close(self) noexcept


@cython.final
cdef class IncomingPickup:
    cdef aio_pickup* shared
    cdef int process
    cdef Extent rest
    cdef uint64_t mark, slice_size
    cdef uint32_t number
    cdef bint only_if_matched

    cdef void expect(self, aio_pickup* shared, Header* header, const char* payload) noexcept
    cdef inline bint is_due(self, Destination destination) noexcept
    cdef size_t read_slice(self, Destination destination) noexcept
    cdef size_t decline(self, bint for_good) noexcept
