cdef class Inflow:
    cdef PeerLink peer
    cdef Window window
    cdef dict arriving  # by number: those of which some frames are still to come
    cdef object error  # why no more messages will come
    cdef uint64_t messages_received, bytes_received
    cdef InboundMessage spare
    cdef aio_gauge gauge

    cdef inline InboundMessage new_message(self, Entry mailbox, Header* header, Envelope* envelope,
                                           uint64_t charge)


cdef class Recipient(Operation):
    cdef InboundMessage message
    cdef aio_span target  # its buffer, if it has one

    cdef bint take(self, InboundMessage message) except -1
    cdef int end(self, error) except -1


@cython.final
cdef class InboundMessage(Destination):
    cdef Inflow inflow
    cdef Entry mailbox  # read it with `mailbox_of`, in matching.pxi
    cdef Recipient recipient
    cdef bytes meta
    cdef object storage  # bytes or a Block, which becomes the result
    cdef dict attachments
    cdef char* data
    cdef uint64_t meta_size, body_size
    cdef uint64_t received  # of metadata and body together
    cdef uint64_t stored  # how much of the start of the body is in `storage`
    cdef uint64_t charge
    cdef Layout layout
    cdef uint32_t number
    cdef uint8_t direct
    cdef uint8_t is_item  # of a stream, so it counts as matched throughout, and demands no credit
    cdef uint8_t demands_credit  # so that its deferred payload comes before a receive asks for it
    cdef uint8_t is_read_at_once  # by a handler, so it is worth keeping in the cache
    cdef bint is_spoilt  # a rescue failed, and the user may have written over its bytes since

    cdef inline uint64_t size(self) noexcept
    cdef inline bint is_deferred(self) noexcept
    cdef inline bint is_whole(self) noexcept
    cdef int expect_frames(self, uint32_t number, dict attachments) except -1

    cdef int allocate(self, bint with_body) except -1
    cdef inline void write_body(self, uint64_t offset, const char* source, size_t length) noexcept
    cdef int write(self, const char* source, size_t length) except -1
    cdef int rescue(self) except -1

    cdef inline void pair(self, Recipient recipient, bint direct) noexcept
    cdef inline void unpair(self) noexcept
    cdef int on_match(self) except -1
    cdef inline void demand_no_credit(self) noexcept
    cdef void end_deferral(self) noexcept
    cdef void ensure_charged(self) noexcept
    cdef int forget(self) except -1
    cdef inline void recycle(self) noexcept
