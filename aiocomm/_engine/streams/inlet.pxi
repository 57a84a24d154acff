# The receiving end of a stream, and its window: how many items and bytes may be unread.
#
# An item that does not fit into the window's bytes is deferred, so a stream can always go on, and
# never holds more than its window. outlet.pxi is the other end.

FILLS_WINDOW = <uint64_t>1 << 32


@cython.final
cdef class Allowance:
    """What one peer's streams may still add to their windows.

    Together they get half of the endpoint's limits, so stalled streams leave room for the rest.
    """

    def __cinit__(self, Budget budget):
        self.items = budget.message_limit // 2
        self.bytes = min(budget.endpoint_limit // 2, <int64_t>UINT32_MAX // 2)


@cython.final
cdef class Inlet(Gate):
    """As an operation, it ends when the peer has confirmed a subscription, or with the stream."""

    cdef Pollable source(self):
        return self.receiver.peer.link

    cdef inline void set_call(self, Operation call) noexcept:
        self.call = call

    # The window.

    cdef int admit(self, InboundMessage item) except -1:
        if self.unread_items + self.due_items >= self.window_items or (
            self.latest is not None and not self.latest.is_whole()
        ):
            raise self.receiver.peer.protocol_error("an item that its stream had no room for")
        self.latest = item
        self.unread_items += 1
        self.unread_bytes += charge_for(item.size())
        self.receiver.window.count_matched(1)
        return 0

    cdef int on_gone(self, InboundMessage item) except -1:
        cdef int64_t size = charge_for(item.size())
        self.receiver.window.count_matched(-1)
        self.unread_items -= 1
        self.unread_bytes -= size
        self.due_items += 1
        self.due_bytes += size
        if item is self.latest:
            self.latest = None
        if self.mailbox.ending is not None:
            return self.retire() if self.unread_items == 0 else 0
        if item.tag & FILLS_WINDOW and self.unread_items == 0 and not self.skips:
            # The reader has caught up with a writer that the window held back.
            self.widen(
                min(3 * self.window_items, MOST_WINDOW_ITEMS - self.window_items,
                    self.allowance.items // 4),
                min(3 * self.window_bytes + KiB, MOST_WINDOW_BYTES - self.window_bytes,
                    self.allowance.bytes // 4),
            )
        if 2 * self.due_items >= self.window_items or 2 * self.due_bytes > self.window_bytes:
            self.grant()
        return self.pull_ahead()

    cdef int pull_ahead(self) except -1:
        cdef InboundMessage item = self.latest
        if item is None or not item.is_deferred():
            return 0
        cdef int64_t excess = self.unread_bytes - self.window_bytes
        if excess > 0 and (self.unread_items > 1 or excess > self.allowance.bytes // 2):
            return 0
        if not self.receiver.window.has_room_for(charge_for(item.size())):
            return 0
        try:
            item.allocate(True)
        except MemoryError:
            return 0  # its receive will try again, and report it
        item.ensure_charged()
        item.on_match()
        if excess > 0:
            self.widen(0, excess)
            self.grant()
        return 0

    cdef void widen(self, int64_t items, int64_t size) noexcept:
        items, size = max(items, 0), max(size, 0)
        self.allowance.items -= items
        self.allowance.bytes -= size
        self.window_items += items
        self.window_bytes += size
        self.due_items += items
        self.due_bytes += size

    cdef int grant(self) except -1:
        cdef Header header = make_header(FRAME_WINDOW, self.number, self.due_bytes)
        header.context = self.due_items
        self.due_items = self.due_bytes = 0
        return self.receiver.peer.send_header(header)

    cdef int announce_window(self) except -1:
        """Tell the peer of the first window, which no call has carried."""
        self.due_items, self.due_bytes = self.window_items, self.window_bytes
        return self.grant()

    # Skipping.

    cdef int on_skip(self, uint64_t count) except -1:
        """The publisher has newer items, and has dropped `count` that came after those here."""
        cdef InboundMessage oldest
        if not self.skips:
            raise self.receiver.peer.protocol_error("a skip to a stream that must lose nothing")
        self.skipped += count
        while self.mailbox.unread.size and (
            count or 2 * self.unread_items > self.window_items
            or 2 * self.unread_bytes > self.window_bytes
            or self.latest is not None and self.latest.is_deferred()
        ):
            oldest = <InboundMessage>self.mailbox.unread.first
            if oldest.is_whole():
                drop_message(oldest)
            elif oldest.is_deferred():
                self.drop_latest()
            else:
                break  # it is on its way, and so would its successor be if this were dropped
            self.skipped += 1
        return 0

    cdef int drop_latest(self) except -1:
        """Refuse the item whose payload has not all come, if there is one."""
        cdef InboundMessage item = self.latest
        if item is None or item.is_whole():
            return 0
        cdef Recipient receive = item.recipient
        self.receiver.peer.send_control(FRAME_REFUSE, item.number, 0)
        drop_message(item)
        return 0 if receive is None else self.mailbox.post(receive)

    # Ending.

    cdef int end(self, error) except -1:
        """No more items will come. None means that the stream has ended well."""
        self.call = None
        self.settle(FINISHED if error is None else FAILED, error)
        self.mailbox.end(StopAsyncIteration() if error is None else error)
        return self.retire() if self.unread_items == 0 else 0

    cdef int shut(self, error) except -1:
        """Drop the items that have come, and any that follow."""
        self.settle(FINISHED if isinstance(error, StopAsyncIteration) else FAILED, error)
        self.mailbox.end(error)  # first, so that dropping grants nothing
        self.drop_latest()
        self.mailbox.shut(error)
        return self.retire()

    cdef bint cancel(self) except -1:
        """The reader has left."""
        call, self.call = self.call, None
        if call is not None:
            (<Operation>call).cancel()
        if self.is_open:
            self.shut(StopAsyncIteration())
        return True

    cdef int retire(self) except -1:
        if self.is_open:
            self.is_open = False
            self.allowance.items += self.window_items
            self.allowance.bytes += self.window_bytes
            del self.receiver.stream_mailboxes[self.number]
        if self.unread_items == 0:  # or else a receive still holds one
            self.mailbox.set_gate(None)
        return 0


cdef Inlet new_inlet(Receiver receiver, Allowance allowance, uint32_t number, int share,
                     bint skips):
    cdef Inlet inlet = Inlet.__new__(Inlet)
    # The share shrinks as streams become many, so the allowance is never used up.
    cdef int64_t parts = share + len(receiver.stream_mailboxes)
    cdef int64_t most_items = ITEMS_WHEN_SKIPPING if skips else MOST_WINDOW_ITEMS
    inlet.scheduler = receiver.peer.scheduler
    inlet.receiver, inlet.allowance, inlet.number, inlet.skips = receiver, allowance, number, skips
    inlet.mailbox = Mailbox(<Context>receiver.contexts.by_number[CONTEXT_ITEMS], receiver)
    inlet.mailbox.set_gate(inlet)
    receiver.stream_mailboxes[number] = inlet.mailbox
    inlet.is_open = True
    inlet.widen(
        max(1, min(allowance.items // parts, most_items)),
        min(allowance.bytes // parts, <int64_t>MOST_WINDOW_BYTES),
    )
    inlet.due_items = inlet.due_bytes = 0
    return inlet
