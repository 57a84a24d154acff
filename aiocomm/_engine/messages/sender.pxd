@cython.final
cdef class Goodbye(Control):
    cdef Outflow outflow


@cython.final
cdef class Sender(Outflow):
    cdef Flushes flushes
    cdef bint is_peer_closing
    cdef bint has_other_work  # for the cores, so the fewest copies are better than the soonest end
    cdef uint64_t expected_in_return  # the most that the exchange which is starting will receive

    cdef inline void note_other_work(self) noexcept
    cdef inline Request send(self, uint32_t context, data, tag, complete)
    cdef inline Request send_in_exchange(self, uint32_t context, data, tag, uint64_t expected)
    cdef Request send_from_anywhere(self, uint32_t context, data, tag, complete)
    cdef Request send_from_host(self, uint32_t context, data, tag, complete, filling)
    cdef inline Send send_encoded(self, uint32_t context, uint64_t tag, uint8_t ack, filling, owner,
                                  aio_span span, Layout layout, Payload payload)
    cdef int start(self, Send send) except -1
    cdef int send_now(self, uint32_t context, data, tag) except -1
    cdef int send_whole(self, Send send) except -1

    cdef int on_answer(self, uint8_t kind, uint32_t number) except -1
    cdef int on_peer_closing(self, uint64_t messages_received) except -1
    cdef inline bint peer_closed_before(self, uint64_t messages) noexcept

    cdef list unfinished_sends(self)
    cdef list queued_sends(self)
    cdef int end(self, error) except -1
    cdef list take_unstarted_sends(self)
    cdef int fail_purged(self, list sends, error) except -1
    cdef int say_goodbye(self, bint has_answered_all) except -1
