# A send and a receive as one request. As with any receive, only claiming it consumes the message.


@cython.final
cdef class SendRecv(Operation):
    cdef Pollable source(self):
        return None if self.receive is None else self.receive.source()

    cdef int run(self) except -1:
        cdef Operation half
        cdef bint finished = True
        if self.is_split:
            return 0
        for half in (self.receive, self.send):
            if half is None or half.state == FINISHED:
                continue
            if half.state != PENDING:
                self.settle(half.state, half.outcome)
                self.cancel_halves()
                return 0
            half.set_waiter(self)
            finished = False
        return self.finish(None) if finished else 0

    cdef bint cancel_halves(self) except -1:
        cdef bint stopped = self.send is not None and self.send.cancel()
        if self.is_split:
            return stopped
        return (self.receive is not None and self.receive.cancel()) or stopped

    cdef bint cancel(self) except -1:
        if not self.cancel_halves():
            return False
        if self.state == FINISHED:
            self.state = PENDING
        self.settle(CANCELLED, None)
        return True

    cdef int abandon(self) except -1:
        # The receive is cancelled and the send goes on, each by itself.
        cdef Operation half
        if self.is_split:
            return 0
        self.is_split = True
        for half in (self.receive, self.send):
            if half is not None:
                half.set_waiter(None)
                half.abandon()
        return 0

    cdef object claim(self):
        if self.receive is None:
            return None
        if self.receive.state == FAILED:  # in decoding, at an earlier claim
            raise fresh_copy(self.receive.outcome)
        data = self.receive.claim()
        return data if self.out is None else self.out


cdef Request start_sendrecv(Group group, data, dest, source, tag, out):
    enter_section()
    try:
        return start_halves(group, data, dest, source, tag, out)
    finally:
        leave_section()


cdef Request start_halves(Group group, data, dest, source, tag, out):
    # The link is polled only after the send, for which the peer is waiting.
    cdef Receive receive = None if source is None else post_half(group, source, tag, out)
    cdef Operation send = None
    cdef SendRecv both
    try:
        if dest is not None:
            send = send_half(group, data, dest, tag, room_in(receive))
    except BaseException:
        if receive is not None:
            receive.cancel()
        raise
    if send is None and receive is not None:
        receive.give_when_filled(out)
        request = new_request(group.engine, receive)
    else:
        both = SendRecv.__new__(SendRecv)
        both.scheduler = group.engine
        both.send, both.receive, both.out = send, receive, out
        both.run()
        request = new_request(group.engine, both)
    if receive is not None:
        poll_for(receive)
        if receive.state == PENDING:
            receive.note_start()
    return request


cdef inline Receive post_half(Group group, source, tag, out):
    cdef Style style = RETURN_DATA if out is None else FILL_BUFFER
    if PyDict_GET_SIZE(group.departures):
        return <Receive>operation_behind(group.receive(MESSAGES, style, out, source, tag, None))
    cdef Receive receive = prepare_receive(group.mailbox(MESSAGES, source), style, out, tag, None)
    group.engine.reap()
    receive.mailbox.post(receive)
    return receive


cdef inline uint64_t room_in(Receive receive) noexcept:
    if receive is None:
        return 0
    return receive.target.nbytes if receive.style == FILL_BUFFER else UINT64_MAX


cdef inline Operation send_half(Group group, data, dest, tag, uint64_t expected):
    """None means that the message has left."""
    cdef Route route = group.route(dest, "dest")
    if route.departure is not None:
        return ended_operation(group.engine, FAILED, route.departure)
    cdef Request request = route.channel.sender.send_in_exchange(
        route.first_context + <int>MESSAGES, data, tag, expected
    )
    cdef Operation send = operation_behind(request)
    if send is None:
        request.recycle()
    return send


cdef inline bint is_flat_array(data) noexcept:
    return cnp.PyArray_CheckExact(data) and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>data)


cdef inline bint lies_before(cnp.ndarray first, cnp.ndarray second) noexcept:
    return cnp.PyArray_BYTES(first) + bytes_in(first) <= cnp.PyArray_BYTES(second)


cdef object apart_from(data, out, int codec):
    """`data`, or a copy if a receive into `out` would overwrite it while it is being sent."""
    cdef aio_span span
    cdef Layout layout
    cdef Operand sent
    if is_flat_array(data) and is_flat_array(out) and (
        lies_before(<cnp.ndarray>data, <cnp.ndarray>out)
        or lies_before(<cnp.ndarray>out, <cnp.ndarray>data)
    ):
        return data
    try:
        owner = acquire_to_send(data, &span, &layout, codec)
        if owner is None:
            sent = new_payload(data, UINT64_MAX, codec).contents
        else:
            sent = Operand(owner, False)
        if not sent.may_overlap(Operand(out)):
            return data
    except DeviceArrayError:
        return data  # staging makes a copy
    if owner is None or type(data) is np.matrix or layout.flags & FLAG_TENSOR:
        return data.detach().clone() if is_torch_tensor(data) else copy.deepcopy(data)
    return owner.copy() if cnp.PyArray_Check(owner) else bytes(owner)
