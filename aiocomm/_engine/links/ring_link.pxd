cdef extern from "aiocomm/_engine/links/ring.h" nogil:
    ctypedef struct aio_ring:
        char* bulk
        uint64_t bulk_size, bulk_position
    size_t aio_ring_size(size_t bulk_size)
    void aio_ring_open(aio_ring* ring, char* memory, size_t bulk_size)
    char* aio_ring_payload(const aio_ring* ring, size_t length)
    bint aio_ring_has_room(aio_ring* ring, size_t length)
    uint64_t aio_ring_bulk_in_use(aio_ring* ring)
    bint aio_ring_publish(aio_ring* ring, const void* header, size_t length)
    bint aio_ring_writer_sleep(aio_ring* ring, size_t length)
    void aio_ring_writer_wake(aio_ring* ring)
    bint aio_ring_readable(const aio_ring* ring)
    void aio_ring_header(const aio_ring* ring, void* header)
    bint aio_ring_consume(aio_ring* ring, size_t length)
    bint aio_ring_reader_sleep(aio_ring* ring)
    void aio_ring_reader_wake(aio_ring* ring)
    void aio_ring_read_ahead(const aio_ring* ring)
    bint aio_ring_must_wake_writer(aio_ring* ring)
    aio_pickup* aio_ring_pickup(const aio_ring* ring)


cdef class RingLink(Link):
    cdef MemoryMap memory
    cdef aio_ring outgoing, incoming
    cdef aio_gauge gauge
    cdef object doorbell
    cdef int descriptor
    cdef size_t wanted  # the length of the frame that found no room
    cdef size_t unanswered  # frames read since the last that was written
    cdef uint64_t trim_after, position_at_trim  # positions in the outgoing bulk area
    cdef bint peer_gone
    cdef public bint awaits_socket  # the pending queue's head needs room there, not in the ring

    cdef readonly OutgoingPickup outgoing_pickup
    cdef IncomingPickup incoming_pickup
    cdef object pickup_timer
    cdef uint64_t pickup_timer_started

    cdef int ring(self) except -1

    cdef int start_pickup_timer(self) except -1
    cdef int on_pickup_frame(self, Header* header, const char* payload) except -1

    @cython.final
    cdef inline bint has_pickup_due(self) noexcept
    cdef bint pick_up(self) except -1
