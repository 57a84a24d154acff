# Flow control at the sender: the credit in hand, and the sends that wait for more.
#
# A send needs one message credit to be announced, and byte credit for its payload. Without the
# first it is held. Without the second it is deferred: the peer gets only its envelope.


cdef class Transfer(Outgoing):
    """A message on its way out, as far as flow control needs to know it."""

    cdef int start_streaming(self) except -1:
        """It is deferred no longer."""
        raise NotImplementedError


cdef class Outflow:
    """The messages that are going to one peer."""

    def __cinit__(self, PeerLink peer, uint64_t max_message_bytes):
        self.peer = peer
        self.max_message_bytes = max_message_bytes
        self.message_credit = INITIAL_MESSAGE_CREDIT
        self.held = Queue.__new__(Queue)
        self.deferred = Queue.__new__(Queue)
        self.announced = {}
        self.tag_queues = {}

    cdef inline void set_message_limit(self, uint64_t limit) noexcept:
        self.max_message_bytes = limit

    cdef object too_large(self, uint64_t size):
        return LimitError(
            f"a message of {size} bytes passes max_message_bytes ({self.max_message_bytes}), here "
            f"or at {self.peer.name}; split it, or raise the option on both sides"
        )

    # Messages of one frame.

    cdef inline bint is_clear_for(self, uint64_t size) noexcept:
        """Whether a new message has credit, and nothing ahead of it."""
        return (
            charge_for(size) <= self.credit and self.message_credit
            and self.peer.link.pending.size == 0 and not self.peer.link.broken
        )

    cdef inline bint fits_one_frame(self, uint64_t size, Layout* layout) noexcept:
        """Whether a message that is ready and wants no acknowledgement can do without an envelope.

        Only an envelope has room for a dtype's fingerprint, or a number to pair attachments or
        the two ends of a traced message by.
        """
        return (
            size <= self.peer.link.max_whole_frame and charge_for(size) <= self.credit
            and layout.format != FORMAT_DESCRIBED and not layout.flags & FLAG_ATTACHED
            and (size < LEAST_TRACED_MESSAGE or trace_spans == NULL)
        )

    cdef inline int put_one_frame(self, uint32_t context, uint64_t tag, Layout* layout,
                                  uint64_t meta_size, uint64_t size, aio_cursor* cursor) except -1:
        """Offer a whole message to the link, and pay for its bytes if the link takes it."""
        cdef Header header = Header(
            FRAME_MESSAGE, layout.flags, layout.format, size, context, meta_size, tag
        )
        cdef int status = self.peer.link.put(&header, cursor)
        if status != NO_RESOURCE:
            self.credit -= charge_for(size)
            self.count_sent(size)
        return status

    cdef inline void count_sent(self, uint64_t size) noexcept:
        self.messages_sent += 1
        self.bytes_sent += size

    cdef inline void count_confirmed(self, uint64_t messages) noexcept:
        self.messages_confirmed = max(self.messages_confirmed, messages)

    # Credit.

    cdef void accept_first_credit(self, uint64_t size, uint32_t messages,
                                  uint64_t standing) noexcept:
        self.standing_credit = standing
        self.credit = size
        self.message_credit += messages

    cdef int on_credit(self, uint64_t size, uint32_t messages) except -1:
        self.asked_for_credit = False
        self.credit += size
        self.message_credit += messages
        self.start_deferred()
        self.release_held()
        return self.refund_surplus()

    cdef inline void spend_message_credit(self) noexcept:
        self.message_credit -= 1

    cdef int submit(self, Transfer transfer) except -1:
        if self.message_credit == 0:
            return self.held.append(transfer)
        self.message_credit -= 1
        return self.peer.link.submit(transfer)

    cdef int return_message_credit(self) except -1:
        self.message_credit += 1
        return self.release_held()

    cdef int release_held(self) except -1:
        # All at once: a send that then fails comes back here, and must not reorder the rest.
        cdef bint released = False
        while self.held.size and self.message_credit:
            self.message_credit -= 1
            self.peer.link.enqueue(<Outgoing>self.held.pop())
            released = True
        return self.peer.link.drain() if released else 0

    cdef inline void spend_credit_on(self, Transfer transfer) noexcept:
        self.credit -= charge_for(transfer.size)

    cdef int defer(self, Transfer transfer) except -1:
        self.least_deferred = min(self.least_deferred, charge_for(transfer.size))
        return self.deferred.append(transfer)

    cdef int start_deferred(self) except -1:
        """Spend new credit on the deferred sends that it covers, oldest first."""
        cdef Transfer transfer = <Transfer>self.deferred.first
        cdef Transfer following
        cdef uint64_t charge, least = UINT64_MAX
        while transfer is not None:
            if self.credit < self.least_deferred:
                return 0
            following = <Transfer>transfer.after
            charge = charge_for(transfer.size)
            if charge > self.credit:
                least = min(least, charge)
            else:
                self.credit -= charge
                self.peer.send_control(FRAME_START, transfer.number, charge)
                transfer.start_streaming()
            transfer = following
        self.least_deferred = least
        return 0

    cdef int refund_surplus(self) except -1:
        """Give back credit that was meant for sends which no longer need it."""
        cdef uint64_t surplus = self.credit - self.standing_credit
        if self.deferred.size or self.credit <= 2 * self.standing_credit:
            return 0
        self.credit -= surplus
        return self.peer.send_control(FRAME_REFUND, 0, surplus)

    cdef int ask_for_full_credit(self) except -1:
        """The peer would wait until half is used, which a caller who never waits may not do."""
        if self.asked_for_credit:
            return 0
        self.asked_for_credit = True
        return self.peer.send_control(FRAME_REFUND, 0, 0)

    # Operations that the peer answers.

    cdef uint32_t unused_number(self) except 0:
        self.last_number += 1
        while self.last_number == 0 or self.last_number in self.announced:
            self.last_number += 1
        return self.last_number

    cdef int expect_answer(self, uint32_t number, Operation operation) except -1:
        self.announced[number] = operation
        return 0

    cdef int forget_number(self, uint32_t number) except -1:
        if number:
            self.announced.pop(number, None)
        return 0

    # Messages with one tag stream one at a time, and those with different tags alternate.

    cdef inline bint is_streaming(self, uint32_t context, uint64_t tag) except -1:
        return PyDict_GET_SIZE(self.tag_queues) and (context, tag) in self.tag_queues

    cdef bint join_tag_queue(self, tuple key, Transfer transfer) except -1:
        """Returns whether `transfer` is the first, and so may stream now."""
        waiting = self.tag_queues.get(key)
        if waiting is None:
            self.tag_queues[key] = Queue.__new__(Queue)
            return True
        (<Queue>waiting).append(transfer)
        return False

    cdef int leave_tag_queue(self, tuple key, Transfer transfer) except -1:
        cdef Queue waiting = <Queue>self.tag_queues[key]
        cdef bint was_first = transfer.queue is not waiting
        transfer.leave()
        if was_first and waiting.size:
            return self.peer.link.submit(<Outgoing>waiting.pop())
        if was_first:
            del self.tag_queues[key]
        return 0
