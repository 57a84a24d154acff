# A receive. It holds its message until the result is claimed, so cancelling never loses one.


@cython.final
cdef class Receive(Recipient):
    cdef Pollable source(self):
        return None if self.mailbox.inflow is None else self.mailbox.inflow.peer.link

    cdef inline void give_when_filled(self, result) noexcept:
        self.given = result

    cdef bint is_open_ended(self) noexcept:
        return self.message is None

    cdef int let_go_of_buffer(self) except -1:
        if self.buffer is not None:
            drop_after_section(self.buffer)
            self.buffer = None
        if self.given is not None:
            drop_after_section(self.given)
            self.given = None
        return 0

    cdef int end(self, error) except -1:
        self.let_go_of_buffer()
        if self.style == ITERATE and isinstance(error, EndpointClosedError):
            error = StopAsyncIteration()
        return self.fail(error)

    cdef int report_failure(self) except -1:
        return 0

    cdef inline bint plainly_fits(self, InboundMessage message) noexcept:
        return (
            self.style == FILL_BUFFER and message.body_size <= self.target.nbytes
            and message.layout.format == self.layout.format >= FORMAT_PLAIN
            and message.layout.fingerprint == self.layout.fingerprint
        )

    cdef object objection(self, InboundMessage message, size_t room):
        """Why the buffer cannot take this message, or None."""
        cdef Layout theirs = message.layout
        if theirs.format == FORMAT_STRUCTURE:
            return MismatchError(
                f"the message with tag {message.tag} is structured data, which no buffer can "
                "hold; it stays queued for recv()"
            )
        if not (is_raw(theirs.format) or is_raw(self.layout.format)) and (
            theirs.format != self.layout.format
            or theirs.fingerprint != self.layout.fingerprint
            or (self.style == FILL_WITH_MANY and self.must_swap(message))
        ):
            return MismatchError(
                f"the message with tag {message.tag} holds {describe_format(theirs.format)} and "
                f"the buffer {self.buffer.dtype}; it stays queued, for recv() or a buffer of its "
                "dtype or of bytes"
            )
        if message.body_size > room:
            return TruncatedError(
                f"the message with tag {message.tag} has {message.body_size} bytes and the buffer "
                f"{room}; it stays queued for a larger one", message.body_size,
            )
        return None

    cdef inline bint must_swap(self, InboundMessage message) noexcept:
        return (
            (message.layout.flags ^ self.layout.flags) & FLAG_SWAPPED
            and not (is_raw(message.layout.format) or is_raw(self.layout.format))
        )

    cdef bint take(self, InboundMessage message) except -1:
        cdef bint direct = False
        if self.style >= FILL_BUFFER:
            if not self.plainly_fits(message):
                error = self.objection(message, self.target.nbytes)
                if error is not None:
                    self.end(error)
                    return False
            direct = not self.abandoned
        if message.meta_size or not direct:
            try:
                message.allocate(not direct)
            except MemoryError:
                self.end(MemoryError(
                    f"no memory for a message of {message.size()} bytes; it stays queued"
                ))
                return False
        if message.queue is not None:
            mailbox_of(message).remove(message)
        message.pair(self, direct)
        self.copied = 0
        if trace_spans != NULL and message.number and message.size() >= LEAST_TRACED_MESSAGE:
            if is_users_context(self.mailbox.context.number):
                peer = message.inflow.peer.uid()
                self.trace(SPAN_RECEIVE, "recv", peer, message.number, message.size())
        if message.layout.flags & (FLAG_DEFERRED | FLAG_ACK_MATCH):
            message.on_match()
        if message.number and not message.is_whole():
            self.scheduler.activate(message.inflow.peer.link)  # a pickup may have waited for this
        if message.stored or message.is_whole():
            self.run()
        return True

    cdef int run(self) except -1:
        cdef InboundMessage message = self.message
        cdef size_t part
        if message is None or self.state != PENDING:
            return 0
        while message.direct and self.copied < message.stored:
            part = min(message.stored - self.copied, <uint64_t>COPY_CHUNK)
            aio_span_write(
                &self.target, self.copied, message.data + self.copied, part, message.body_size
            )
            self.copied += part
            if self.scheduler.spend(part) and self.copied < message.stored:
                return self.scheduler.make_runnable(self)
        if message.is_whole():
            if not self.mailbox.has_receives():
                self.scheduler.pause_reading()
            self.finish(None)
        return 0

    cdef bint cancel(self) except -1:
        cdef InboundMessage message = self.message
        if self.state != PENDING and message is None:
            return False
        self.leave()
        self.state = PENDING
        self.settle(CANCELLED, None)
        if message is not None:
            mailbox_of(message).put_back(message)
        self.let_go_of_buffer()
        return True

    cdef int abandon(self) except -1:
        if self.state != PENDING and self.message is None:
            return 0
        self.abandoned = True
        if self.scheduler.closed:
            return self.cancel()  # no turn will come, and there is no queue left to disturb
        try:
            if self.message is not None:
                self.message.rescue()  # now, before the user writes to the buffer again
        except MemoryError:
            pass  # the cancellation reports it
        return self.scheduler.cancel_soon(self)

    cdef object claim(self):
        cdef InboundMessage message = self.message
        if message is None:
            return self.outcome
        if self.abandoned:
            raise asyncio.CancelledError()
        if self.style >= FILL_BUFFER and has_moved(self.buffer):
            self.cancel()
            self.state = FAILED
            self.outcome = StateError(f"{TENSOR_MOVED}. The message stays queued")
            raise fresh_copy(self.outcome)
        result = None
        if self.style == FILL_BUFFER:
            if self.must_swap(message):
                swap_start(self.buffer, message.body_size)
            if self.staging is not None:
                self.staging.land(self.buffer, message.body_size)
                self.staging = None
            result, self.given = self.given, None
            if result is None:
                result = mailbox_of(message).status_of(message)
        elif self.style != FILL_WITH_MANY:
            result = message.storage
            if message.layout.format != FORMAT_BYTES:
                result = self.decode(message)
            if self.style == RETURN_MESSAGE:
                result = new_record(Message, result, message.tag, mailbox_of(message).source())
        message.unpair()
        if message.is_item:
            self.mailbox.gate.on_gone(message)
        message.inflow.window.release(message.charge)
        if self.style == FILL_WITH_MANY:
            result = self.take_waiting(message.body_size)
        self.outcome = result
        message.recycle()
        self.buffer = None  # last, since it may run a finalizer
        return result

    cdef int recycle(self) except -1:
        self.mailbox.set_spare_receive(self)
        self.outcome = self.mailbox = None
        return 0

    cdef object decode(self, InboundMessage message):
        cdef int codec = self.scheduler.codec
        if message.inflow.peer.link.takes_attachments:  # so it is shared memory, and the same user
            codec |= TRUSTS_PEER
        try:
            return decode(
                message.layout.format, message.layout.flags, message.meta, <Block>message.storage,
                codec, message.attachments,
            )
        except (NotSupportedError, MemoryError) as error:
            if self.is_last_chance:
                drop_message(message)
            else:
                self.cancel()
            self.outcome = error.with_traceback(None)
        except OSError as error:
            self.outcome = error.with_traceback(None)
            drop_message(message)
        except Exception as error:
            self.outcome = message.inflow.peer.protocol_error(f"unreadable data ({error})")
            drop_message(message)
        self.state = FAILED
        raise fresh_copy(self.outcome)

    cdef object consume(self):
        """Like `claim`, for a message that nobody else could receive: it is gone either way."""
        self.is_last_chance = True
        return self.claim()

    cdef list take_waiting(self, size_t used):
        """Consume the messages that fit after the first, and return a view of each."""
        cdef InboundMessage message
        memory = byte_view(self.buffer)
        cdef list views = [memory[:used]]
        cdef size_t least_room = self.scheduler.options.min_multi_recv
        while self.target.nbytes - used >= least_room:
            message = self.mailbox.find(self.tag, self.mask)
            if message is None and not self.scheduler.overdue and self.mailbox.poll():
                message = self.mailbox.find(self.tag, self.mask)
            if message is None or not message.is_whole():
                break
            if self.objection(message, self.target.nbytes - used) is not None:
                break
            aio_copy(self.target.base + used, message.data, message.body_size, 0)
            views.append(memory[used:used + message.body_size])
            used += message.body_size
            message.on_match()
            drop_message(message)
            self.scheduler.spend(EFFORT_OF_FRAME + message.body_size)
        return views


cdef object byte_view(buffer):
    if cnp.PyArray_Check(buffer):
        return memoryview(buffer.reshape(-1).view(np.uint8))
    return buffer.cast("B") if buffer.nbytes else memoryview(bytearray())


cdef int swap_start(array, size_t nbytes) except -1:
    if nbytes == array.nbytes and not cnp.PyArray_ISUSERDEF(array):
        array.byteswap(inplace=True)
    else:
        # A cast, because byteswap does nothing to the types of ml_dtypes 0.4.
        count = nbytes // array.itemsize
        swapped = array.flat[:count].view(array.dtype.newbyteorder())
        array.flat[:count] = swapped.astype(array.dtype)
    return 0


cdef inline Receive new_receive(Mailbox mailbox, Style style):
    cdef Receive receive
    if is_unheld(<PyObject*>mailbox.spare_receive):
        receive = <Receive>mailbox.spare_receive
        mailbox.set_spare_receive(None)
        receive.state = PENDING
        receive.abandoned = False
        receive.forget_start()
    else:
        receive = Receive.__new__(Receive)
        receive.scheduler = mailbox.context.scheduler
    receive.mailbox = mailbox
    receive.style = style
    return receive


cdef int set_buffer(Receive receive, buffer, Style style) except -1:
    try:
        receive.buffer = acquire(buffer, &receive.target, &receive.layout, True)
    except DeviceArrayError:
        if style == FILL_WITH_MANY:
            raise
        receive.staging = new_staging(receive.scheduler.options)
        buffer = receive.staging.target(buffer)
        receive.buffer = acquire(buffer, &receive.target, &receive.layout, True)
    if receive.buffer is None:
        raise TypeError(
            f"cannot receive into a {type(buffer).__name__}; pass an array or a bytearray"
        )
    if style == FILL_WITH_MANY and receive.target.ndim:
        raise ValueError("recv_many needs a contiguous buffer")
    return 0


cdef inline Receive prepare_receive(Mailbox mailbox, Style style, buffer, tag, mask):
    """A receive with the user's arguments, ready to be posted."""
    cdef Receive receive = new_receive(mailbox, style)
    parse_pattern(tag, mask, &receive.tag, &receive.mask)
    if style == FILL_BUFFER and is_writable_array(buffer):
        receive.buffer = acquire_array(<cnp.ndarray>buffer, &receive.target, &receive.layout)
        check_can_hold(&receive.target)
    elif style >= FILL_BUFFER:
        set_buffer(receive, buffer, style)
    elif style == NEXT_ITEM:
        receive.buffer = buffer
    receive.order = receive.scheduler.take_order()
    return receive


cdef inline int poll_for(Receive receive) except -1:
    """Call it after posting, so that a message which is already on the link lands in the buffer."""
    if receive.state == PENDING and receive.mailbox.inflow is not None:
        receive.scheduler.activate(receive.mailbox.inflow.peer.link)
        receive.scheduler.poll(receive.mailbox.inflow.peer.link)
    return 0


cdef Request start_receive(Mailbox mailbox, Style style, buffer, tag, mask):
    cdef Scheduler scheduler = mailbox.context.scheduler
    cdef Receive receive = prepare_receive(mailbox, style, buffer, tag, mask)
    enter_section()
    try:
        scheduler.reap()
        mailbox.post(receive)
        request = new_request(scheduler, receive)  # dropping it cancels, should the poll raise
        # Tasks that share a link read it in batches: the last of those awake does it for all.
        if mailbox.posted.size <= 1 or not scheduler.has_woken_anyone():
            poll_for(receive)
        elif receive.state == PENDING and mailbox.inflow is not None:
            scheduler.activate(mailbox.inflow.peer.link)
        if receive.state == PENDING:
            receive.note_start()
        return request
    finally:
        leave_section()


cdef Receive post_receive(Mailbox mailbox, uint64_t tag, char* data, size_t size):
    """A receive for the engine's own use, into `data`. If that is NULL, it gives the message."""
    cdef Receive receive = new_receive(mailbox, RETURN_DATA if data == NULL else FILL_BUFFER)
    receive.tag, receive.mask = tag, UINT64_MAX
    receive.layout = Layout(FORMAT_BYTES, 0, 0)
    aio_span_flat(&receive.target, data, size)
    receive.order = receive.scheduler.take_order()
    mailbox.post(receive)
    return receive


cdef object probe(Mailbox mailbox, tag, mask):
    cdef uint64_t bits, mask_bits
    parse_pattern(tag, mask, &bits, &mask_bits)
    enter_section()
    try:
        return mailbox.probe(bits, mask_bits)
    finally:
        leave_section()
