cdef class Transfer(Outgoing):
    cdef uint64_t size
    cdef uint32_t number  # by which the peer knows it, once it has the envelope

    cdef int start_streaming(self) except -1


cdef class Outflow:
    cdef PeerLink peer
    cdef object error  # why no new send can work
    cdef uint64_t max_message_bytes

    cdef uint64_t credit, standing_credit, message_credit
    cdef bint asked_for_credit
    cdef Queue held, deferred
    cdef uint64_t least_deferred  # no deferred send needs less credit than this

    cdef dict announced  # by number: the sends and flushes that the peer may answer
    cdef uint32_t last_number
    cdef dict tag_queues  # by context and tag: the sends behind the one that is streaming

    cdef uint64_t messages_sent, bytes_sent, messages_confirmed

    cdef inline void set_message_limit(self, uint64_t limit) noexcept
    cdef object too_large(self, uint64_t size)

    cdef inline bint is_clear_for(self, uint64_t size) noexcept
    cdef inline bint fits_one_frame(self, uint64_t size, Layout* layout) noexcept
    cdef inline int put_one_frame(self, uint32_t context, uint64_t tag, Layout* layout,
                                  uint64_t meta_size, uint64_t size, aio_cursor* cursor) except -1
    cdef inline void count_sent(self, uint64_t size) noexcept
    cdef inline void count_confirmed(self, uint64_t messages) noexcept

    cdef void accept_first_credit(self, uint64_t size, uint32_t messages,
                                  uint64_t standing) noexcept
    cdef int on_credit(self, uint64_t size, uint32_t messages) except -1
    cdef inline void spend_message_credit(self) noexcept
    cdef int submit(self, Transfer transfer) except -1
    cdef int return_message_credit(self) except -1
    cdef int release_held(self) except -1
    cdef inline void spend_credit_on(self, Transfer transfer) noexcept
    cdef int defer(self, Transfer transfer) except -1
    cdef int start_deferred(self) except -1
    cdef int refund_surplus(self) except -1
    cdef int ask_for_full_credit(self) except -1

    cdef uint32_t unused_number(self) except 0
    cdef int expect_answer(self, uint32_t number, Operation operation) except -1
    cdef int forget_number(self, uint32_t number) except -1

    cdef inline bint is_streaming(self, uint32_t context, uint64_t tag) except -1
    cdef bint join_tag_queue(self, tuple key, Transfer transfer) except -1
    cdef int leave_tag_queue(self, tuple key, Transfer transfer) except -1
