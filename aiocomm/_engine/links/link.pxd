cpdef enum LinkStatus:
    OK = 0
    IN_PROGRESS = 1
    NO_RESOURCE = 2
    BUSY = 3

cdef enum:
    MORE = 4  # from Outgoing.retry: it sent a part, and wants to go again after the others


# What a sender would do while its peer picked up a payload.
cdef enum Meanwhile:
    IDLES
    RECEIVES_AS_MUCH
    SERVES_OTHERS


cdef class Outgoing(Operation):
    cdef int retry(self) except -1
    cdef int frame_left(self) except -1
    cdef int picked_up(self, size_t count) except -1
    cdef bint can_be_purged(self) noexcept


cdef class Destination(Entry):
    cdef bint is_lent  # a link may be writing to the user's buffer, until `Link.stop_landing`

    cdef inline void set_lent(self, bint is_lent) noexcept
    cdef char* landing(self, size_t length, bint engine_memory_only) noexcept
    cdef bint is_matched(self) noexcept
    cdef int landed(self, size_t length) except -1


cdef class Sink:
    cdef int on_frame(self, Header* header, const char* payload) except -1
    cdef Destination destination_of(self, uint32_t number)
    cdef int on_link_failure(self, cause) except -1
    cdef object protocol_error(self, str what)


@cython.final
cdef class LinkSet:
    cdef Scheduler scheduler
    cdef set members
    cdef Trimmer trimmer
    cdef FramePool frames
    cdef int retries_before_queueing

    cdef int open(self, options) except -1
    cdef int close(self) except -1
    cdef int poll_all(self) except -1


cdef class Link(Pollable):
    cdef Sink sink
    cdef LinkSet link_set
    cdef Queue pending
    cdef readonly str transport
    cdef readonly size_t segment_size
    cdef readonly bint broken
    cdef size_t max_whole_frame, max_data_frame, max_pickup
    cdef object on_flushed
    cdef Outgoing lender  # whose buffer the frame that is being written lies in
    cdef uint64_t staging_copies, retries
    cdef bint resuming, write_failed
    cdef bint takes_attachments
    cdef bint peer_picks_up  # it knows FRAME_PICKUP
    cdef list early_calls  # the peer may be ready, and sending, before this side is bound

    cpdef int pending_add(self, Outgoing entry) except -1
    cdef bint postpone(self, method, argument) except -1

    cdef int bind(self, LinkSet link_set, Sink sink, Link previous) except -1
    cdef inline void mark_broken(self) noexcept
    cdef int on_bound(self) except -1
    cdef int put(self, Header* header, aio_cursor* payload) except -1
    cdef bint open_with(self, Header* header, const void* payload) noexcept
    cdef int cork(self, bint is_corked) except -1
    cdef bint takes_at_once(self, uint64_t size) noexcept
    cdef inline void borrow_from(self, Outgoing lender) noexcept
    cdef int stop_borrowing(self) except -1
    cdef inline void allow_pickups(self, bint allowed) noexcept
    cdef bint leave_for_pickup(self, Outgoing lender, uint32_t number, aio_cursor* payload,
                               Meanwhile meanwhile) except -1
    cdef bint has_pickup_out(self) noexcept
    cdef size_t withdraw_pickup(self) noexcept
    cdef int end_pickup(self) except -1
    cdef void stop_landing(self, bint keeps_bytes) noexcept
    cdef bint flushed(self) except -1
    cdef int wait_for_room(self) except -1

    cdef inline int enqueue(self, Outgoing operation) except -1
    cdef int submit(self, Outgoing operation) except -1
    cdef int drain(self) except -1
    cdef int complete_flush(self) except -1


@cython.final
cdef class Retry(Outgoing):
    cdef object attempt


cdef object peer_ended()
cdef object interruption_by(error)
