cdef enum Stage:
    QUEUED  # the peer knows nothing of it
    DEFERRED  # the peer has its envelope, and the payload waits for credit or a receive
    STREAMING
    LEAVING  # the link has taken its last frame, and still reads from the buffer
    LEFT


@cython.final
cdef class Send(Transfer):
    cdef Outflow outflow
    cdef Payload payload
    cdef Epoch epoch
    cdef Stage stage
    cdef uint32_t context, attached_as
    cdef uint8_t awaited_ack
    cdef uint64_t offset
    cdef tuple tag_queue  # its key, while it streams or waits to
    cdef bint awaits_device  # which is still filling the payload
    cdef bint awaits_pull  # it is deferred, whatever the credit
    cdef bint may_be_picked_up
    cdef Meanwhile meanwhile

    cdef inline void join_epoch(self, Epoch epoch) noexcept
    cdef inline void allow_pickup(self, Meanwhile meanwhile) noexcept
    cdef inline void wait_for_pull(self) noexcept
    cdef inline bint has_message_credit(self) noexcept
    cdef int wait_for_device(self, filling) except -1

    cdef int announce(self) except -1
    cdef int put_envelope(self) except -1
    cdef int give_up(self, error) except -1

    cdef bint join_tag_queue(self) except -1
    cdef int leave_tag_queue(self) except -1
    cdef int stream(self) except -1
    cdef bint advance(self, size_t count) noexcept
    cdef inline bint awaits_pickup(self) noexcept
    cdef int continue_from(self, Payload copy) except -1
    cdef int sent_last_frame(self, int status) except -1

    cdef int on_ack(self) except -1
    cdef int leave_epoch(self) except -1
    cdef int let_go_of_buffer(self) except -1
    cdef int drop_payload(self) except -1
    cdef int retire(self, State state, outcome) except -1
    cdef int queue_abort(self) except -1
    cdef int withdraw(self, State state, outcome) except -1


cdef Send new_send(Outflow outflow, uint32_t context, uint64_t tag, Payload payload, uint8_t ack)
