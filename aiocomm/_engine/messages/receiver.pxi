# The receiving half of a connection: it checks the peer's frames and turns them into messages.


@cython.final
cdef class Receiver(Inflow):
    def __cinit__(self, PeerLink peer, Budget budget, ContextTable contexts):
        self.contexts = contexts
        self.mailboxes = {}
        self.stream_mailboxes = {}

    cdef inline Mailbox mailbox_for(self, uint32_t number):
        """None if that context is not open to this peer."""
        if self.recent_mailbox is not None and self.recent_mailbox.context.number == number:
            return self.recent_mailbox
        return self.look_up_mailbox(number)

    cdef Mailbox look_up_mailbox(self, uint32_t number):
        cdef Mailbox mailbox = <Mailbox>self.mailboxes.get(number)
        if mailbox is None:
            context = <Context>self.contexts.by_number.get(number)
            if context is None:
                return None
            if context.ranks is not None and self.peer.job_rank not in context.ranks:
                return None
            mailbox = self.mailboxes[number] = Mailbox(context, self)
        self.recent_mailbox = mailbox
        return mailbox

    # Frames.

    cdef int check_envelope(self, Header* header, Envelope* envelope) except -1:
        cdef uint64_t limit = self.window.budget.max_message_bytes
        if envelope.body_size > limit or envelope.meta_size > limit - envelope.body_size:
            raise self.peer.protocol_error(f"a message larger than max_message_bytes ({limit})")
        if header.format >= FORMAT_PLAIN + PyTuple_GET_SIZE(PLAIN_DTYPES):
            raise self.peer.protocol_error(f"a message of unknown format {header.format}")
        if header.format != FORMAT_STRUCTURE and envelope.meta_size > MAX_ARRAY_META:
            raise self.peer.protocol_error("an array whose description passes the limit of 1 MiB")
        return 0

    cdef inline InboundMessage admit(self, Header* header, Envelope* envelope):
        """Account for a new message. Returns None if nothing could ever receive it."""
        cdef Window window = self.window
        cdef uint64_t charge = 0
        self.check_envelope(header, envelope)
        if not header.flags & FLAG_DEFERRED:
            charge = charge_for(envelope.meta_size + envelope.body_size)
            window.take_credit(charge)
        if header.context == CONTEXT_ITEMS:
            return self.admit_item(header, envelope, charge)
        window.admit_message()
        window.hold(charge)
        cdef Mailbox mailbox = self.mailbox_for(header.context)
        # A close that waits for remote memory must not let messages use up its replies' credit.
        if mailbox is None or (
            header.context == CONTEXT_MESSAGES and self.peer.refusal is not None
        ):
            window.release(charge)
            return None
        return self.new_message(mailbox, header, envelope, charge)

    cdef InboundMessage admit_item(self, Header* header, Envelope* envelope, uint64_t charge):
        """Its stream's window stands in for message credit, which waiting calls could use up."""
        cdef Mailbox mailbox = <Mailbox>self.stream_mailboxes.get(<uint32_t>header.tag)
        cdef InboundMessage item = None
        if mailbox is not None:
            item = self.new_message(mailbox, header, envelope, charge)
            mailbox.gate.admit(item)
        self.window.count_messages(1)
        self.window.hold(charge)
        if item is None:
            self.window.release(charge)
        return item

    cdef int on_message(self, Header* header, const char* payload) except -1:
        """A whole message has come in one frame."""
        if header.number > header.length or (
            header.flags & (FLAG_DEFERRED | FLAG_ACK | FLAG_ATTACHED)
        ):
            raise self.peer.protocol_error("a malformed message")
        cdef Envelope envelope = Envelope(header.length - header.number, header.number, 0)
        cdef InboundMessage message = self.admit(header, &envelope)
        if message is None:
            self.messages_received += 1
            return 0
        mailbox_of(message).offer(message)
        ensure_room_for(message)
        message.write(payload, header.length)
        return self.window.replenish()

    cdef int on_begin(self, Header* header, const char* payload) except -1:
        """An envelope has come, and its payload will follow in frames of its own."""
        cdef Envelope envelope
        if header.length != sizeof(Envelope) or header.number == 0 or (
            header.number in self.arriving
        ):
            raise self.peer.protocol_error("a malformed envelope")
        memcpy(&envelope, payload, sizeof(Envelope))
        if envelope.meta_size == 0 and envelope.body_size == 0:
            raise self.peer.protocol_error("an envelope with nothing to follow")
        attachments = None
        if header.flags & FLAG_ATTACHED:
            attachments = self.peer.link.take_attachments(header.number)
        cdef InboundMessage message = self.admit(header, &envelope)
        if message is None:
            return self.peer.send_control(FRAME_REFUSE, header.number, 0)
        message.expect_frames(header.number, attachments)
        mailbox_of(message).offer(message)
        if not header.flags & FLAG_DEFERRED:
            ensure_room_for(message)
        elif message.is_item:
            mailbox_of(message).gate.pull_ahead()
        return self.window.replenish()

    cdef int on_start(self, Header* header) except -1:
        """The peer has spent credit on a deferred send. Our FRAME_PULL may have crossed this."""
        cdef InboundMessage message = <InboundMessage>self.arriving.get(header.number)
        self.window.take_credit(header.tag)
        if message is not None:
            if header.tag != charge_for(message.size()):
                raise self.peer.protocol_error("the wrong charge for a message")
            message.ensure_charged()
            if message.is_deferred():
                message.end_deferral()
                ensure_room_for(message)
        self.window.budget.give_back(0)
        return self.window.replenish()

    cdef int on_data(self, Header* header, const char* payload) except -1:
        cdef InboundMessage message = <InboundMessage>self.arriving.get(header.number)
        if message is None:
            return 0  # it was refused, which the peer will learn
        if message.is_deferred() or header.length > message.size() - message.received:
            raise self.peer.protocol_error("data that it had not announced")
        return message.write(payload, header.length)

    cdef int on_abort(self, Header* header) except -1:
        cdef InboundMessage message = <InboundMessage>self.arriving.get(header.number)
        if message is None:
            if self.peer.link.takes_attachments:
                self.peer.link.take_attachments(header.number)  # they may have come without it
            return 0
        cdef Receive receive = <Receive>message.recipient
        drop_message(message)
        return 0 if receive is None else receive.mailbox.post(receive)

    # Ending.

    cdef int drop_messages(self, Mailbox only, bint whole_too) except -1:
        """Drop the messages still arriving, in one mailbox or all, and perhaps the unread ones."""
        cdef InboundMessage message
        cdef Mailbox mailbox
        cdef list orphans = []
        cdef list dropped = [
            message for message in self.arriving.values() if only is None or message.mailbox is only
        ]
        if whole_too:
            for mailbox in self.mailboxes.values() if only is None else (only,):
                dropped += [message for message in mailbox.unread.entries() if message.is_whole()]
        # The worker's own context ends with its links, which tells the peer. But a close that waits
        # for remote memory has not ended its link, and the peer's close may be waiting for these.
        cdef bint refuse = only is not None and (
            only.context.number != CONTEXT_MESSAGES or self.peer.refusal is not None
        )
        for message in dropped:
            if refuse and (not message.is_whole() or message.layout.flags & FLAG_ACK_MATCH):
                self.peer.send_control(FRAME_REFUSE, message.number, 0)
            if message.recipient is not None:
                orphans.append(message.recipient)
            drop_message(message)
        for receive in sorted(orphans, key=order_of):
            (<Receive>receive).mailbox.post(<Receive>receive)
        return 0

    cdef int empty_mailbox(self, Mailbox mailbox, error) except -1:
        self.drop_messages(mailbox, True)
        return mailbox.fail_receives(error)

    cdef int leave_context(self, Context context) except -1:
        """Drop what this peer has in `context`, which has been closed."""
        cdef Mailbox mailbox = <Mailbox>self.mailboxes.pop(context.number, None)
        if mailbox is None:
            return 0
        self.recent_mailbox = None
        return self.empty_mailbox(mailbox, context.error)

    cdef int end(self, error, bint drop_unread) except -1:
        """No more messages will come. Receives fail once they find nothing left to read."""
        cdef Mailbox mailbox
        self.peer.scheduler.reap()
        if self.error is None or drop_unread:
            self.error = error
        self.spare = None
        self.window.close()
        self.drop_messages(None, drop_unread)
        for mailbox in self.mailboxes.values():
            mailbox.fail_receives(self.error)
        if self.window.unread_messages == 0:
            self.peer.endpoint._on_finished()
        return 0


cdef inline int ensure_room_for(InboundMessage message) except -1:
    """Allocate for a message whose bytes are about to come, unless a receive has done so."""
    if message.recipient is None:
        try:
            message.allocate(True)
        except MemoryError:
            drop_message(message)
            raise
    return 0
