# Flow control at the receiver: this is where credit is granted. outflow.pxi spends it.
#
# Credit that has been granted counts as memory already spent.

cdef enum:
    MAX_STANDING_CREDIT = 4 * MiB
    CLOSED_ENDPOINT_OVERHEAD = 8 * KiB


@cython.final
cdef class Budget:
    """A worker's limits, and how much of them its endpoints have between them."""

    def __cinit__(self, options):
        ceiling = 1 << 60
        self.limit = min(options.max_worker_unread_bytes, ceiling)
        self.endpoint_limit = min(options.max_unread_bytes, self.limit)
        self.message_limit = min(options.max_unread_messages, 1 << 31)
        self.max_message_bytes = min(options.max_message_bytes, ceiling)
        self.starved = Queue.__new__(Queue)

    cdef inline int give_back(self, int64_t size) except -1:
        cdef Window window
        self.committed -= size
        while self.starved.size and self.committed < self.limit:
            window = <Window>self.starved.pop()
            window.replenish()
            if window.queue is not None:
                break
        return 0


@cython.final
cdef class Window(Entry):
    """What one peer may send us, and what it has sent that is still unread."""

    def __cinit__(self, PeerLink peer, Budget budget):
        self.peer = peer
        self.budget = budget

    cdef tuple open(self):
        """The first grant, which travels in the handshake."""
        cdef Budget budget = self.budget
        self.is_open = True
        budget.windows += 1
        # Idle peers never give this back, so the share shrinks as they become many.
        self.standing = min(
            <int64_t>MAX_STANDING_CREDIT, budget.endpoint_limit,
            budget.limit // (16 * budget.windows),
        )
        self.granted = max(0, min(self.standing, budget.limit - budget.committed))
        self.granted_messages = budget.message_limit
        budget.committed += self.granted
        return self.granted, self.granted_messages - INITIAL_MESSAGE_CREDIT, self.standing

    cdef int close(self) except -1:
        if not self.is_open:
            return 0
        self.is_open = False
        self.budget.windows -= 1
        self.leave()
        if self.unread_messages:
            self.overhead = CLOSED_ENDPOINT_OVERHEAD
        granted, self.granted = self.granted, 0
        return self.budget.give_back(granted - self.overhead)

    cdef inline int admit_message(self) except -1:
        if self.granted_messages == 0:
            raise self.peer.protocol_error("more messages than it had credit for")
        self.granted_messages -= 1
        self.count_messages(1)
        return 0

    cdef inline void count_messages(self, int64_t change) noexcept:
        self.unread_messages += change
        self.budget.unread_messages += change

    cdef inline void count_matched(self, int64_t change) noexcept:
        self.matched_messages += change

    cdef inline void count_demand(self, uint64_t size, int sign) noexcept:
        """A deferred send that is too large for any credit waits for a receive instead."""
        cdef int64_t charge = charge_for(size)
        if charge <= self.budget.endpoint_limit:
            self.demand += sign * charge

    cdef int on_refund(self, uint64_t size) except -1:
        """The peer gives credit back or, with a size of 0, asks for all that it may have."""
        self.take_credit(size)
        self.wants_full_credit = size == 0
        self.budget.give_back(0)
        return self.replenish()

    cdef inline int take_credit(self, uint64_t size) except -1:
        if size > <uint64_t>self.granted:
            raise self.peer.protocol_error("more bytes than it had credit for")
        self.granted -= size
        self.budget.committed -= size
        return 0

    cdef inline bint has_room_for(self, int64_t size) noexcept:
        """Whether that much more may be held, beside the credit that peers have."""
        return (
            self.unread + self.granted + size <= self.budget.endpoint_limit
            and self.budget.committed + size <= self.budget.limit
        )

    cdef inline void hold(self, int64_t size) noexcept:
        self.unread += size
        self.budget.unread_bytes += size
        self.budget.committed += size

    cdef inline int release(self, int64_t size) except -1:
        """A message that held `size` bytes is gone."""
        self.count_messages(-1)
        self.unread -= size
        self.budget.unread_bytes -= size
        if self.is_open:
            self.budget.give_back(size)
            return self.replenish()
        if self.unread_messages == 0:
            size += self.overhead
            self.overhead = 0
            self.peer.endpoint._on_finished()
        return self.budget.give_back(size)

    cdef inline int replenish(self) except -1:
        if (
            2 * self.granted > self.standing and self.demand == 0 and not self.wants_full_credit
            and 2 * self.granted_messages > self.budget.message_limit
        ):
            return 0
        return self.grant_what_is_due()

    cdef int grant_what_is_due(self) except -1:
        cdef Budget budget = self.budget
        cdef int64_t unmatched = self.unread_messages - self.matched_messages
        cdef int64_t messages = max(0, budget.message_limit - unmatched - self.granted_messages)
        cdef int64_t wanted = min(self.standing + self.demand, budget.endpoint_limit - self.unread)
        cdef int64_t size = wanted - self.granted
        # Wait until half is used up, so that credit costs a frame only now and then.
        cdef bint bytes_due = size > 0 and (
            size >= self.granted or self.demand > self.granted or self.wants_full_credit
        )
        cdef bint messages_due = messages > 0 and messages >= self.granted_messages
        if not (bytes_due or messages_due) or not self.is_open:
            return 0
        if size > budget.limit - budget.committed:
            size = budget.limit - budget.committed
            if self.queue is None:
                budget.starved.append(self)
        size = max(size, 0)
        if size == 0 and not messages_due:
            return 0
        self.wants_full_credit = False
        self.granted += size
        self.granted_messages += messages
        budget.committed += size
        return self.peer.send_control(FRAME_CREDIT, messages, size)
