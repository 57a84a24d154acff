# The streams of one connection, in both directions.


@cython.final
cdef class StreamTable:
    def __cinit__(self, Sender sender, Receiver receiver):
        self.sender = sender
        self.receiver = receiver
        self.allowance = Allowance(receiver.window.budget)
        self.outlets = {}

    cdef uint32_t unused_number(self) except 0:
        self.last_number += 2
        while (
            self.last_number == 0 or self.last_number in self.receiver.stream_mailboxes
            or upload_of(self.last_number) in self.outlets
        ):
            self.last_number += 2
        return self.last_number

    cdef bint is_free_for_peer(self, uint32_t number) except -1:
        return not (
            number % 2 or number in self.outlets
            or upload_of(number) in self.receiver.stream_mailboxes
        )

    cdef Inlet open_inlet(self, uint32_t number, int share, bint skips):
        return new_inlet(self.receiver, self.allowance, number, share, skips)

    cdef int open_outlet(self, Outlet outlet, uint32_t number, int64_t items,
                         int64_t size) except -1:
        return outlet.open(self.sender, self.outlets, number, items, size)

    cdef int on_frame(self, Header* header) except -1:
        """A frame for a stream that is not open may have crossed its end, and is ignored."""
        if header.kind == FRAME_WINDOW:
            outlet = <Outlet>self.outlets.get(header.number)
            return 0 if outlet is None else outlet.on_window(header.context, header.tag)
        cdef Mailbox mailbox = <Mailbox>self.receiver.stream_mailboxes.get(header.number)
        if mailbox is None:
            return 0
        cdef Inlet inlet = <Inlet>mailbox.gate
        if header.kind == FRAME_SKIP:
            self.receiver.peer.limit_answers(self.receiver.window.budget.message_limit)
            return inlet.on_skip(header.tag)
        if header.kind == FRAME_SUBSCRIBED:
            return inlet.finish(None)
        if header.number % 2 == 0:
            raise self.receiver.peer.protocol_error("the end of results without a reply")
        return inlet.end(None)

    cdef int stop_sending(self) except -1:
        for outlet in list(self.outlets.values()):
            (<Outlet>outlet).close()
        return 0

    cdef int stop_receiving(self, error, bint drop_unread) except -1:
        cdef Inlet inlet
        for mailbox in list(self.receiver.stream_mailboxes.values()):
            inlet = <Inlet>(<Mailbox>mailbox).gate
            if drop_unread:
                inlet.shut(error)
            elif inlet.number % 2:  # results end with their call, whose reply may have come
                inlet.end(error)
        return 0
