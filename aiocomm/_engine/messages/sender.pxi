# The sending half of a connection: it starts sends, takes the peer's answers, and ends them.
#
# A small message that has credit is one frame, and needs no Send at all.


@cython.final
cdef class Goodbye(Control):
    """The last frame. Nothing may follow it, so it waits for the messages that are streaming."""

    cdef int retry(self) except -1:
        return MORE if self.outflow.tag_queues else Control.retry(self)


@cython.final
cdef class Sender(Outflow):
    def __cinit__(self, *args):
        self.flushes = Flushes(self)

    cdef inline void note_other_work(self) noexcept:
        self.has_other_work = True

    # Starting a send.

    cdef inline Request send(self, uint32_t context, data, tag, complete):
        if cnp.PyArray_CheckExact(data):
            return self.send_from_host(context, data, tag, complete, None)
        return self.send_from_anywhere(context, data, tag, complete)

    cdef inline Request send_in_exchange(self, uint32_t context, data, tag, uint64_t expected):
        """A send whose caller receives up to `expected` bytes meanwhile."""
        self.expected_in_return = expected
        try:
            return self.send(context, data, tag, LOCAL)
        finally:
            self.expected_in_return = 0

    cdef Request send_from_anywhere(self, uint32_t context, data, tag, complete):
        try:
            return self.send_from_host(context, data, tag, complete, None)
        except DeviceArrayError:
            pass
        staging = new_staging(self.peer.scheduler.options)
        data = staging.source(data)
        filling = when_filled(self.peer.scheduler.loop, staging)
        return self.send_from_host(context, data, tag, complete, filling)

    cdef Request send_from_host(self, uint32_t context, data, tag, complete, filling):
        """The envelope goes at once. The payload waits for the future `filling`, if any."""
        cdef uint64_t bits = parse_bits(tag, "tag")
        cdef uint8_t ack = parse_completion(complete)
        cdef aio_span span
        cdef Layout layout
        cdef Payload payload = None
        cdef int codec = self.peer.scheduler.codec
        owner = acquire_to_send(data, &span, &layout, codec)
        if owner is None or not needs_no_meta(owner, &layout):
            payload = encode(data, owner, &span, &layout, codec, self.peer.link.takes_attachments)
        enter_section()
        try:
            return new_request(
                self.peer.scheduler,
                self.send_encoded(context, bits, ack, filling, owner, span, layout, payload),
            )
        finally:
            leave_section()

    cdef inline Send send_encoded(self, uint32_t context, uint64_t tag, uint8_t ack, filling, owner,
                                  aio_span span, Layout layout, Payload payload):
        """With no `payload`, the message is the bytes in `span`. Gives None if it has left."""
        cdef aio_cursor cursor = aio_cursor(&span, 1, 0)
        cdef int status = NO_RESOURCE
        cdef uint64_t size, meta_size = 0
        if payload is None:
            size = span.nbytes
        else:
            layout, meta_size = payload.layout, payload.meta_size
            size = meta_size + payload.body_size
            cursor = aio_cursor(payload.spans, payload.count, 0)
        if (
            not ack and filling is None and self.error is None and size <= self.max_message_bytes
            and self.is_clear_for(size) and self.fits_one_frame(size, &layout)
        ):
            status = self.put_one_frame(context, tag, &layout, meta_size, size, &cursor)
            if status != NO_RESOURCE:
                self.spend_message_credit()
            if status == OK:
                return None

        if payload is None:
            payload = encode(owner, owner, &span, &layout, 0)
        cdef Send send = new_send(self, context, tag, payload, ack)
        send.note_start()
        self.peer.scheduler.note_possible_delay()
        if size // 2 < self.expected_in_return:
            send.allow_pickup(RECEIVES_AS_MUCH)
        else:
            send.allow_pickup(SERVES_OTHERS if self.has_other_work else IDLES)
        if filling is not None:
            send.wait_for_device(filling)
        if status == IN_PROGRESS:
            send.join_epoch(self.flushes.epoch)
            send.sent_last_frame(status)
        else:
            self.start(send)
        return send

    cdef int start(self, Send send) except -1:
        self.peer.scheduler.reap()
        if self.held.size == 0 and self.deferred.size == 0 and (
            charge_for(send.size) > self.credit or self.message_credit == 0
        ):
            self.peer.scheduler.poll(self.peer.link)  # credit may be waiting there
        if self.error is not None:
            self.flushes.note_loss(self.error)
            return send.retire(FAILED, self.error)
        send.join_epoch(self.flushes.epoch)
        return self.submit(send)

    cdef int send_now(self, uint32_t context, data, tag) except -1:
        """Hand a message to the link whole, or raise having sent none of it."""
        cdef uint64_t bits = parse_bits(tag, "tag")
        cdef aio_span span
        cdef Layout layout
        cdef int codec = self.peer.scheduler.codec
        owner = acquire_to_send(data, &span, &layout, codec)
        payload = encode(data, owner, &span, &layout, codec, self.peer.link.takes_attachments)
        enter_section()
        try:
            return self.send_whole(new_send(self, context, bits, payload, 0))
        finally:
            leave_section()

    cdef int send_whole(self, Send send) except -1:
        cdef PeerLink peer = self.peer
        cdef int status = MORE
        if not self.is_clear_for(send.size):
            peer.scheduler.poll(peer.link)
        if self.error is not None:
            raise fresh_copy(self.error)
        if self.is_clear_for(send.size) and (
            send.size <= peer.link.segment_size or peer.link.takes_at_once(send.size)
        ):
            self.spend_message_credit()
            send.join_epoch(self.flushes.epoch)
            while status == MORE:
                status = send.retry()
            if send.state == FAILED:
                raise fresh_copy(send.outcome)
            if send.stage >= LEAVING:
                send.set_abandoned(True)
                return send.let_go_of_buffer()
            send.withdraw(CANCELLED, None)
        elif self.credit < charge_for(send.size) <= self.standing_credit:
            self.ask_for_full_credit()
        peer.scheduler.poll(peer.link)  # so that a caller who only ever retries gets on
        raise WouldBlockError(
            f"{peer.name} cannot take {send.size} bytes now; await send(), which waits"
        )

    # The peer's answers.

    cdef int on_answer(self, uint8_t kind, uint32_t number) except -1:
        """The peer has sent FRAME_ACK, FRAME_PULL or FRAME_REFUSE."""
        operation = self.announced.get(number)
        if isinstance(operation, Flush):
            return (<Flush>operation).on_ack()
        cdef Send send = <Send>operation
        if send is None:
            return 0  # it was cancelled meanwhile
        if kind == FRAME_ACK:
            return send.on_ack()
        if kind == FRAME_REFUSE:
            what = "endpoint" if send.context == CONTEXT_MESSAGES else "communicator"
            send.retire(FAILED, EndpointClosedError(
                f"{self.peer.name} has closed the {what} that this message was for"
            ))
        elif send.stage == DEFERRED:
            send.start_streaming()
        return self.refund_surplus()

    cdef int on_peer_closing(self, uint64_t messages_received) except -1:
        self.is_peer_closing = True
        self.count_confirmed(messages_received)
        return self.end(EndpointClosedError(
            f"{self.peer.name} closed the endpoint before this could reach it"
        ))

    cdef inline bint peer_closed_before(self, uint64_t messages) noexcept:
        """Whether the peer has said that it took no more than the first `messages`."""
        return self.is_peer_closing and self.messages_confirmed <= messages

    # Ending.

    cdef list unfinished_sends(self):
        cdef Link link = self.peer.link
        operations = {*self.held.entries(), *link.pending.entries(), *self.announced.values()}
        operations.add(link.lender)
        return sorted([
            operation for operation in operations
            if isinstance(operation, Send) and (<Send>operation).state == PENDING
        ], key=order_of)

    cdef list queued_sends(self):
        """The sends that have not left this process."""
        return [send for send in self.unfinished_sends() if (<Send>send).stage < LEFT]

    cdef int end(self, error) except -1:
        cdef Send send
        cdef bint any_unsent = self.flushes.memory_backlog
        if self.error is None:
            self.error = error
        # Newest first, so that none is started by the retiring of the one ahead of it.
        for send in reversed(self.unfinished_sends()):
            any_unsent |= send.stage < LEAVING
            send.retire(FAILED, error)
        return self.flushes.end(error, any_unsent)

    cdef list take_unstarted_sends(self):
        """The sends whose payload has not started, oldest first. Give them to `fail_purged`."""
        cdef Send send
        cdef list sends = []
        self.peer.scheduler.reap()
        self.peer.link.pending_purge(sends.append)
        sends += [
            send for send in self.unfinished_sends()
            if send.offset == 0 and send.stage < LEAVING and not send.awaits_pickup()
        ]
        sends.sort(key=order_of)
        return sends

    cdef int fail_purged(self, list sends, error) except -1:
        cdef Send send
        for send in reversed(sends):
            send.set_abandoned(False)  # the caller hears of it, so it is not logged
            send.queue_abort()
            send.retire(FAILED, error)
        if sends:
            self.flushes.fail_all(error)
            self.peer.link.drain()
        return 0

    cdef int say_goodbye(self, bint has_answered_all) except -1:
        cdef Goodbye goodbye = Goodbye.__new__(Goodbye)
        # The goodbye waits by retrying, so what it waits for must be in the link's queue too.
        self.peer.link.allow_pickups(False)
        self.peer.link.end_pickup()
        goodbye.peer = self.peer
        goodbye.outflow = self
        goodbye.header = make_header(FRAME_CLOSE, has_answered_all, 0)
        self.peer.submit_control(goodbye)
        self.peer.stop_control_frames()
        return 0
