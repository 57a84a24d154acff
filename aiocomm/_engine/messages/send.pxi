# A send that could not finish inside its call, from its envelope to its last frame.


@cython.final
cdef class Send(Transfer):
    cdef Pollable source(self):
        return self.outflow.peer.link

    cdef bint can_be_purged(self) noexcept:
        return self.stage == QUEUED

    cdef inline void join_epoch(self, Epoch epoch) noexcept:
        self.epoch = epoch.add_one()

    cdef inline void allow_pickup(self, Meanwhile meanwhile) noexcept:
        self.may_be_picked_up = True
        self.meanwhile = meanwhile

    cdef inline void wait_for_pull(self) noexcept:
        self.awaits_pull = True

    cdef inline bint has_message_credit(self) noexcept:
        return (
            self.stage == QUEUED and self.queue is not self.outflow.held
            and self.context != CONTEXT_ITEMS
        )

    cdef int wait_for_device(self, filling) except -1:
        """Hold the payload back until the future `filling` is done."""
        self.awaits_device = True
        filling.add_done_callback(self.on_filled)
        return 0

    @critical
    def on_filled(self, filling):
        error = filling.exception()
        if self.state != PENDING or self.scheduler.forked:
            return
        self.awaits_device = False
        if error is not None:
            self.withdraw(FAILED, error)
        elif self.stage == STREAMING:
            self.start_streaming()

    cdef int retry(self) except -1:
        return self.announce() if self.stage == QUEUED else self.stream()

    # Its first frame.

    cdef int announce(self) except -1:
        cdef Outflow outflow = self.outflow
        cdef Link link = outflow.peer.link
        if self.payload.uncopied is not None and link.takes_attachments:
            self.payload = self.payload.uncopied
            self.size = self.payload.meta_size + self.payload.body_size
        if self.size > outflow.max_message_bytes:
            return self.give_up(outflow.too_large(self.size))
        if self.payload.attachments is not None:
            self.attached_as = self.attached_as or outflow.unused_number()
            try:
                if not link.attach(self.attached_as, self.payload.attachments):
                    return NO_RESOURCE
            except OSError as error:
                return self.give_up(error.with_traceback(None))
            self.payload.forget_attachments()
        if self.awaited_ack or self.awaits_device or self.awaits_pull:
            return self.put_envelope()
        if not outflow.fits_one_frame(self.size, &self.payload.layout):
            return self.put_envelope()
        cdef aio_cursor cursor = aio_cursor(self.payload.spans, self.payload.count, 0)
        cdef int status = outflow.put_one_frame(
            self.context, self.tag, &self.payload.layout, self.payload.meta_size, self.size, &cursor
        )
        if status == NO_RESOURCE:
            return status
        self.scheduler.spend(EFFORT_OF_FRAME + self.size)
        return self.sent_last_frame(status)

    cdef int put_envelope(self) except -1:
        cdef Outflow outflow = self.outflow
        cdef Payload payload = self.payload
        if self.size == 0:
            # Its last byte is what commits a transfer. Without one it could not be withdrawn.
            payload.seal(b"\0")
            self.size = 1
        cdef bint is_deferred = self.awaits_pull or charge_for(self.size) > outflow.credit
        cdef Header header = Header(
            kind=FRAME_BEGIN,
            flags=payload.layout.flags | self.awaited_ack | (FLAG_DEFERRED if is_deferred else 0),
            format=payload.layout.format,
            length=sizeof(Envelope),
            context=self.context,
            number=self.attached_as or outflow.unused_number(),
            tag=self.tag,
        )
        cdef Envelope envelope = Envelope(
            payload.body_size, payload.meta_size, payload.layout.fingerprint
        )
        cdef aio_span span
        aio_span_flat(&span, &envelope, sizeof(Envelope))
        cdef aio_cursor cursor = aio_cursor(&span, 1, 0)
        cdef bint opens_data = (
            not (is_deferred or self.awaits_device or outflow.is_streaming(self.context, self.tag))
            and outflow.peer.link.open_with(&header, &envelope)
        )
        if not opens_data and outflow.peer.link.put(&header, &cursor) == NO_RESOURCE:
            return NO_RESOURCE
        self.number = header.number
        outflow.expect_answer(self.number, self)
        if trace_spans != NULL and self.size >= LEAST_TRACED_MESSAGE:
            if is_users_context(self.context):
                self.trace(SPAN_SEND, "send", outflow.peer.uid(), self.number, self.size)
        self.scheduler.spend(EFFORT_OF_FRAME)
        if is_deferred:
            self.stage = DEFERRED
            if self.context != CONTEXT_ITEMS:  # the reader of a stream decides when an item moves
                outflow.defer(self)
            return OK
        outflow.spend_credit_on(self)
        if not self.join_tag_queue():
            return OK
        return self.stream() if opens_data else MORE

    cdef int give_up(self, error) except -1:
        if self.has_message_credit():
            self.outflow.return_message_credit()
        self.retire(FAILED, error)
        return OK

    # Its payload.

    cdef bint join_tag_queue(self) except -1:
        """Returns whether it may stream now."""
        self.stage = STREAMING
        if self.awaits_device:
            return False
        self.tag_queue = (self.context, self.tag)
        return self.outflow.join_tag_queue(self.tag_queue, self)

    cdef int leave_tag_queue(self) except -1:
        key, self.tag_queue = self.tag_queue, None
        return 0 if key is None else self.outflow.leave_tag_queue(key, self)

    cdef int start_streaming(self) except -1:
        self.leave()
        if self.join_tag_queue():
            self.outflow.peer.link.submit(self)
        return 0

    cdef int stream(self) except -1:
        cdef Link link = self.outflow.peer.link
        cdef Header header = make_header(FRAME_DATA, self.number, 0)
        cdef aio_cursor cursor = aio_cursor(self.payload.spans, self.payload.count, self.offset)
        if (
            self.may_be_picked_up and link.peer_picks_up and self.offset >= self.payload.meta_size
            and link.leave_for_pickup(self, self.number, &cursor, self.meanwhile)
        ):
            return OK
        header.length = min(self.size - self.offset, link.max_data_frame)
        cdef int status = link.put(&header, &cursor)
        if status == NO_RESOURCE:
            return status
        cdef bint is_last = self.advance(header.length)
        self.scheduler.spend(EFFORT_OF_FRAME + header.length)
        if is_last:
            return self.sent_last_frame(status)
        if status == IN_PROGRESS:
            link.borrow_from(self)
        return MORE

    cdef bint advance(self, size_t count) noexcept:
        """Returns whether those were its last bytes."""
        self.offset += count
        if self.offset == self.size:
            self.outflow.count_sent(self.size)
        return self.offset == self.size

    cdef inline bint awaits_pickup(self) noexcept:
        cdef Link link = self.outflow.peer.link
        return link.lender is self and link.has_pickup_out()

    cdef int picked_up(self, size_t count) except -1:
        cdef aio_cursor cursor = aio_cursor(self.payload.spans, self.payload.count, self.offset)
        cdef const char* data
        # A peer that has left some of this extent would leave the next one too.
        self.may_be_picked_up = count == min(
            aio_adjacent(&cursor, self.offset, &data), self.outflow.peer.link.max_pickup
        )
        if self.advance(count):
            return self.sent_last_frame(OK)
        return self.outflow.peer.link.submit(self)

    cdef int continue_from(self, Payload copy) except -1:
        """Stop reading the payload, and send the rest from an equal one."""
        cdef Link link = self.outflow.peer.link
        if self.payload is None:
            return 0
        drop_after_section(self.payload)
        self.payload = copy
        if not self.awaits_pickup():
            return link.stop_borrowing() if link.lender is self else 0
        if self.advance(link.withdraw_pickup()):
            return self.sent_last_frame(OK)
        return link.submit(self)

    cdef int sent_last_frame(self, int status) except -1:
        self.offset = self.size
        self.stage = LEAVING
        if status == IN_PROGRESS:
            self.outflow.peer.link.borrow_from(self)
        else:
            self.frame_left()
        self.leave_tag_queue()
        return OK

    # Its end.

    cdef int frame_left(self) except -1:
        if self.stage != LEAVING:
            return 0
        self.stage = LEFT
        self.drop_payload()
        if not self.awaited_ack:
            return self.retire(FINISHED, None)
        if self.awaited_ack == FLAG_ACK_MATCH:
            self.leave_epoch()  # flush and close do not wait for the peer's program
        return 0

    cdef int on_ack(self) except -1:
        self.awaited_ack = 0
        return self.retire(FINISHED, None) if self.stage == LEFT else 0

    cdef int leave_epoch(self) except -1:
        epoch, self.epoch = self.epoch, None
        return 0 if epoch is None else (<Epoch>epoch).remove_one()

    cdef int let_go_of_buffer(self) except -1:
        if self.outflow.peer.link.lender is self:
            self.outflow.peer.link.stop_borrowing()
        return self.drop_payload()

    cdef int drop_payload(self) except -1:
        if self.payload is not None:
            drop_after_section(self.payload)
            self.payload = None
        return 0

    cdef int retire(self, State state, outcome) except -1:
        self.stage = LEFT
        self.let_go_of_buffer()
        self.outflow.forget_number(self.number)
        self.settle(state, outcome)
        self.leave_tag_queue()
        self.leave()
        return self.leave_epoch()

    cdef int queue_abort(self) except -1:
        """Tell the peer to forget it, if it has the envelope or any of the shared blocks."""
        cdef uint32_t number = self.number or self.attached_as
        cdef PeerLink peer = self.outflow.peer
        if number:
            # Queued without running the queue, where this send may still have its place.
            peer.link.enqueue(peer.new_control(FRAME_ABORT, number, 0))
        return 0

    cdef int withdraw(self, State state, outcome) except -1:
        """Retire a send whose last frame has not gone, so that it never arrives."""
        cdef Outflow outflow = self.outflow
        cdef bint had_credit = self.has_message_credit()
        if self.tag_queue is None:
            self.leave()
        self.queue_abort()
        self.retire(state, outcome)
        outflow.peer.link.drain()
        if had_credit:
            outflow.return_message_credit()
        return outflow.refund_surplus()

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        if self.awaits_pickup() and self.advance(self.outflow.peer.link.withdraw_pickup()):
            self.sent_last_frame(OK)
        if self.stage >= LEAVING:
            self.let_go_of_buffer()
            return False
        self.withdraw(CANCELLED, None)
        return True


cdef Send new_send(Outflow outflow, uint32_t context, uint64_t tag, Payload payload, uint8_t ack):
    cdef Send send = Send.__new__(Send)
    send.scheduler = outflow.peer.scheduler
    send.outflow = outflow
    send.context = context
    send.tag = tag
    send.order = send.scheduler.take_order()
    send.payload = payload
    send.awaited_ack = ack
    send.size = payload.meta_size + payload.body_size
    if send.size > outflow.max_message_bytes:
        raise outflow.too_large(send.size)
    return send
