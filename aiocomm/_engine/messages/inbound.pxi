# A message at its receiver, from its first frame until a receive consumes it.


cdef class Inflow:
    """The messages that are coming from one peer."""

    def __cinit__(self, PeerLink peer, Budget budget, *args):
        self.peer = peer
        self.window = Window(peer, budget)
        self.arriving = {}

    cdef inline InboundMessage new_message(self, Entry mailbox, Header* header, Envelope* envelope,
                                           uint64_t charge):
        cdef InboundMessage message
        if is_unheld(<PyObject*>self.spare):
            message = self.spare
            self.spare = None
            message.data = NULL
            message.received = message.stored = message.number = 0
            message.direct = message.is_spoilt = 0
        else:
            message = InboundMessage.__new__(InboundMessage)
        message.inflow = self
        message.mailbox = mailbox
        message.tag = header.tag
        message.order = self.peer.scheduler.take_order()
        message.layout = Layout(header.format, header.flags, envelope.fingerprint)
        message.meta_size = envelope.meta_size
        message.body_size = envelope.body_size
        message.charge = charge
        message.is_read_at_once = header.context == CONTEXT_CALLS
        message.is_item = header.context == CONTEXT_ITEMS
        return message


cdef class Recipient(Operation):
    """What a message can be paired with. Its `run` is called when the message is whole."""

    cdef bint take(self, InboundMessage message) except -1:
        """Pair with `message`, or fail and leave it where it is."""
        raise NotImplementedError

    cdef int end(self, error) except -1:
        """Fail, having no message."""
        raise NotImplementedError


@cython.final
@cython.no_gc  # the collector would spend longer on a backlog than reading it takes
cdef class InboundMessage(Destination):
    """Its body lands in `storage` or, while `direct`, in the buffer of its recipient."""

    cdef inline uint64_t size(self) noexcept:
        return self.meta_size + self.body_size

    cdef inline bint is_deferred(self) noexcept:
        """Whether its sender holds the payload back, until there is credit or a receive."""
        return self.layout.flags & FLAG_DEFERRED

    cdef inline bint is_whole(self) noexcept:
        return self.received == self.size() and not self.is_deferred()

    cdef int expect_frames(self, uint32_t number, dict attachments) except -1:
        """Its payload will come in frames of transfer `number`."""
        self.attachments = attachments
        self.number = number
        self.inflow.arriving[number] = self
        if self.is_deferred() and not self.is_item:
            self.demands_credit = True
            self.inflow.window.count_demand(self.size(), 1)
        return 0

    # Where its bytes go.

    cdef int allocate(self, bint with_body) except -1:
        if self.meta_size and self.meta is None:
            self.meta = PyBytes_FromStringAndSize(NULL, self.meta_size)
        if not with_body or self.storage is not None:
            return 0
        if self.layout.format == FORMAT_BYTES:
            self.storage = PyBytes_FromStringAndSize(NULL, self.body_size)
            self.data = PyBytes_AS_STRING(self.storage)
            if self.body_size >= 2 * HUGE_PAGE:
                prefer_huge_pages(self.data, self.body_size)
        else:
            self.storage = new_block(self.body_size)
            self.data = (<Block>self.storage).data
        return 0

    cdef inline void write_body(self, uint64_t offset, const char* source, size_t length) noexcept:
        if self.direct and self.recipient.target.ndim:
            aio_span_write(&self.recipient.target, offset, source, length, self.body_size)
            return
        cdef char* to = (self.recipient.target.base if self.direct else self.data) + offset
        if self.is_read_at_once:
            aio_copy(to, source, length, self.body_size)
        else:
            aio_copy_to_keep(&self.inflow.gauge, to, source, length, self.body_size)

    cdef int write(self, const char* source, size_t length) except -1:
        cdef size_t part = 0
        if self.received < self.meta_size:
            part = min(length, self.meta_size - self.received)
            memcpy(PyBytes_AS_STRING(self.meta) + self.received, source, part)
        if length > part:
            self.write_body(self.received + part - self.meta_size, source + part, length - part)
        return self.landed(length)

    cdef char* landing(self, size_t length, bint engine_memory_only) noexcept:
        cdef uint64_t offset = self.received - self.meta_size
        if self.is_deferred() or self.received < self.meta_size or length > self.body_size - offset:
            return NULL
        if not self.direct:
            return self.data + offset
        if engine_memory_only or self.recipient.target.ndim:
            return NULL
        return self.recipient.target.base + offset

    cdef bint is_matched(self) noexcept:
        return self.recipient is not None

    cdef int landed(self, size_t length) except -1:
        self.received += length
        if not self.direct and self.received > self.meta_size:
            self.stored = self.received - self.meta_size
        if self.received < self.size():
            return 0
        self.inflow.messages_received += 1
        self.inflow.bytes_received += self.received
        if self.number:
            del self.inflow.arriving[self.number]
        if self.layout.flags & FLAG_ACK_DELIVERY:
            self.inflow.peer.send_control(FRAME_ACK, self.number, 0)
        if self.recipient is not None:
            self.recipient.run()
        return 0

    cdef int rescue(self) except -1:
        """Stop using the recipient's buffer, and keep what has landed there."""
        cdef uint64_t landed = max(self.received, self.meta_size) - self.meta_size
        if not self.direct:
            return 0
        if self.is_lent:
            self.inflow.peer.link.stop_landing(True)
        if self.is_spoilt:
            raise MemoryError()
        self.is_spoilt = True
        self.allocate(True)
        self.is_spoilt = False
        aio_span_read(
            &self.recipient.target, self.stored, self.data + self.stored, landed - self.stored
        )
        self.stored = landed
        self.direct = False
        return 0

    # Matching and credit.

    cdef inline void pair(self, Recipient recipient, bint direct) noexcept:
        self.recipient = recipient
        recipient.message = self
        self.direct = direct
        self.inflow.window.count_matched(1 - self.is_item)

    cdef inline void unpair(self) noexcept:
        self.inflow.window.count_matched(self.is_item - 1)
        self.recipient.message = None
        self.recipient = None

    cdef int on_match(self) except -1:
        """Tell the sender, if it waits for this."""
        if self.layout.flags & FLAG_ACK_MATCH:
            self.layout.flags &= ~FLAG_ACK_MATCH
            if self.is_whole():
                self.inflow.peer.send_control(FRAME_ACK, self.number, 0)
            else:
                self.layout.flags |= FLAG_ACK_DELIVERY  # or a cut could lose a "matched" message
        if self.is_deferred():
            self.end_deferral()
            self.inflow.peer.send_control(FRAME_PULL, self.number, 0)
        return 0

    cdef inline void demand_no_credit(self) noexcept:
        if self.demands_credit:
            self.demands_credit = False
            self.inflow.window.count_demand(self.size(), -1)

    cdef void end_deferral(self) noexcept:
        self.layout.flags &= ~FLAG_DEFERRED
        self.demand_no_credit()

    cdef void ensure_charged(self) noexcept:
        if self.charge == 0:
            self.charge = charge_for(self.size())
            self.inflow.window.hold(self.charge)

    cdef int forget(self) except -1:
        """Give back what it holds. It must not be in a mailbox."""
        if self.is_lent:
            self.inflow.peer.link.stop_landing(False)
        # Once it is whole, its number may belong to another transfer.
        if self.number and not self.is_whole():
            del self.inflow.arriving[self.number]
        if self.recipient is not None:
            self.unpair()
        self.end_deferral()
        return self.inflow.window.release(self.charge)

    cdef inline void recycle(self) noexcept:
        """It has been consumed. Keep it for the peer's next message."""
        if self.inflow.error is None:
            self.inflow.spare = self
        self.inflow = self.mailbox = self.meta = self.storage = self.attachments = None
