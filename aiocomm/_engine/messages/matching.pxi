# Pairing messages with receives: the oldest receive wins, and one peer's messages keep their order.


cdef class Consumer:
    """Takes the messages of a mailbox in which no receive is posted."""

    cdef int on_queued(self, InboundMessage message) except -1:
        raise NotImplementedError

    cdef int on_dropped(self, InboundMessage message) except -1:
        raise NotImplementedError


cdef class Gate(Operation):
    """Counts the items of one stream into a mailbox of their own, and out of it."""

    cdef int admit(self, InboundMessage item) except -1:
        """Raises if the peer had no right to send it."""
        raise NotImplementedError

    cdef int pull_ahead(self) except -1:
        """Ask for the payload of a deferred item before its receive comes, if there is room."""
        raise NotImplementedError

    cdef int on_gone(self, InboundMessage item) except -1:
        """It has been consumed or dropped, and is about to give back its credit."""
        raise NotImplementedError


@cython.final
cdef class ContextTable:
    """A worker's open contexts."""

    def __cinit__(self, LinkSet links):
        self.links = links
        self.by_number = {}

    cdef Context open(self, dict ranks):
        cdef Context context = Context(self, self.next_number, ranks)
        self.by_number[context.number] = context
        self.next_number += 1
        return context


@cython.final
cdef class Context:
    """A space of tags of its own. Frames for a context that is not open are dropped."""

    def __cinit__(self, ContextTable table, uint32_t number, dict ranks):
        self.table = table
        self.scheduler = table.links.scheduler
        self.number = number
        self.ranks = ranks
        self.waiting = Queue.__new__(Queue)
        self.anyone = Mailbox(self, None)

    @critical
    def fail_any_source(self, error):
        """Fail the receives from any source that wait now. Later ones work."""
        self.anyone.fail_receives(error)

    cdef int close(self, error) except -1:
        self.error = error
        del self.table.by_number[self.number]
        return 0


@cython.final
cdef class Mailbox(Entry):
    """The receives and unread messages of one context and one peer, or any if `inflow` is None."""

    def __cinit__(self, Context context, Inflow inflow):
        self.context = context
        self.inflow = inflow
        self.posted = Queue.__new__(Queue)
        self.masked = Queue.__new__(Queue)
        self.unread = Queue.__new__(Queue)

    cdef inline void set_consumer(self, Consumer consumer) noexcept:
        self.consumer = consumer

    cdef inline void set_gate(self, Gate gate) noexcept:
        self.gate = gate

    cdef inline void set_spare_receive(self, Recipient receive) noexcept:
        self.spare_receive = receive

    cdef inline object status_of(self, InboundMessage message):
        cdef bint structured = message.layout.format == FORMAT_STRUCTURE
        cdef uint64_t size = message.size() if structured else message.body_size
        if self.last_status is None or message.tag != self.last_tag or size != self.last_size:
            self.last_status = new_record(Status, message.tag, size, self.source())
            self.last_tag, self.last_size = message.tag, size
        return self.last_status

    cdef object source(self):
        if self.context.ranks is None:
            return self.inflow.peer.endpoint
        return self.context.ranks[self.inflow.peer.job_rank]

    cdef object end_error(self):
        """Why no more messages will come, or None."""
        if self.context.number == CONTEXT_ITEMS:
            return self.ending  # a stream may have ended well, whatever became of its peer
        if self.context.error is not None or self.inflow is None:
            return self.context.error
        return self.inflow.error

    # A message comes or goes.

    cdef inline bint has_receives(self) noexcept:
        return self.posted.size or self.masked.size

    cdef inline Recipient older_receive(self, uint64_t tag, Recipient best):
        cdef Entry entry
        if self.posted.size:
            entry = self.posted.find(tag, UINT64_MAX)
            if entry is not None and (best is None or entry.order < best.order):
                best = <Recipient>entry
        if self.masked.size:
            entry = self.masked.find_accepting(tag)
            if entry is not None and (best is None or entry.order < best.order):
                best = <Recipient>entry
        return best

    cdef int offer(self, InboundMessage message) except -1:
        """Give `message` to the oldest receive that takes it, or keep it in its place."""
        cdef Mailbox anyone = self.context.anyone
        cdef Recipient receive
        while True:
            receive = self.older_receive(message.tag, None)
            if anyone.has_receives():
                receive = anyone.older_receive(message.tag, receive)
            if receive is None:
                break
            receive.leave()
            if receive.take(message):
                return 0
        self.unread.insert_in_order(message)
        if self.queue is None:
            self.context.waiting.append(self)
        if self.consumer is not None:
            self.consumer.on_queued(message)
        return 0

    cdef int remove(self, InboundMessage message) except -1:
        self.unread.remove(message)
        if self.unread.size == 0:
            self.leave()
        elif self.after is not None:
            # To the back, so that a busy peer does not starve the others.
            self.leave()
            self.context.waiting.append(self)
        return 0

    cdef int drop(self, InboundMessage message) except -1:
        """Forget `message`. If a receive had matched it, the caller must post that again."""
        if message.queue is not None:
            self.remove(message)
            if self.consumer is not None:
                self.consumer.on_dropped(message)
        if message.is_item:
            self.gate.on_gone(message)
        return message.forget()

    cdef int put_back(self, InboundMessage message) except -1:
        """Match `message` again, since its receive was cancelled."""
        if self.context.error is not None or self.inflow.peer.closed_here or self.is_shut:
            return self.drop(message)
        try:
            message.rescue()
        except MemoryError as error:
            # Losing one message silently would be worse than losing the connection loudly.
            self.drop(message)
            self.inflow.peer.link.fail(error)
            return 0
        message.unpair()
        message.ensure_charged()
        return self.offer(message)

    # A receive comes or goes.

    cdef InboundMessage find(self, uint64_t tag, uint64_t mask):
        if self.inflow is not None:
            return <InboundMessage>self.unread.find(tag, mask)
        cdef Entry mailbox = self.context.waiting.first
        while mailbox is not None:
            message = (<Mailbox>mailbox).unread.find(tag, mask)
            if message is not None:
                return <InboundMessage>message
            mailbox = mailbox.after
        return None

    cdef int post(self, Recipient receive) except -1:
        if self.consumer is not None:
            return receive.cancel()  # it was for one message, which has been withdrawn
        cdef InboundMessage message = None
        if self.context.waiting.size:
            message = self.find(receive.tag, receive.mask)
        if message is not None:
            if receive.take(message) and message.inflow.window.granted_messages == 0:
                message.inflow.window.replenish()
            return 0
        error = self.end_error()
        if error is not None:
            return receive.end(error)
        return (self.posted if receive.mask == UINT64_MAX else self.masked).insert_in_order(receive)

    cdef int fail_receives(self, error) except -1:
        while self.has_receives():
            (<Recipient>(self.posted if self.posted.size else self.masked).pop()).end(error)
        return 0

    cdef int end(self, error) except -1:
        """A stream has no more items. Those that are here can still be read."""
        if self.ending is None:
            self.ending = error
        return self.fail_receives(self.ending)

    cdef int shut(self, error) except -1:
        """Drop a stream's items, and raise `error` in their place."""
        self.is_shut = True
        self.ending = error
        while self.unread.size:
            self.drop(<InboundMessage>self.unread.first)
        return self.fail_receives(error)

    cdef int poll(self) except -1:
        """Look for new frames where this mailbox's messages come from."""
        if self.inflow is None:
            return self.context.scheduler.poll_if_few(None)
        return self.context.scheduler.poll(self.inflow.peer.link)

    cdef object probe(self, uint64_t tag, uint64_t mask):
        """The status of the message that a receive would take, or None."""
        self.context.scheduler.reap()
        cdef InboundMessage message = self.find(tag, mask)
        if message is None:
            if self.inflow is None:
                self.context.table.links.poll_all()
            else:
                self.poll()
            message = self.find(tag, mask)
        return None if message is None else mailbox_of(message).status_of(message)


cdef inline Mailbox mailbox_of(InboundMessage message):
    return <Mailbox>message.mailbox


cdef inline int drop_message(InboundMessage message) except -1:
    return mailbox_of(message).drop(message)
