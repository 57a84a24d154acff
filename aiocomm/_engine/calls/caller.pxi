# The caller's side of a call: a message to a handler, and a receive for its reply.


cpdef uint32_t code_of_name(str name) except? 0:
    """The upper half of a call's tag, by which it waits for its handler without being read."""
    return zlib.crc32(name.encode("utf-8", "surrogatepass"))


@cython.final
cdef class Call(Operation):
    """Every call that arrives gets one reply, so the receive stays posted after a cancellation."""

    cdef Pollable source(self):
        return self.peer.link

    cdef int run(self) except -1:
        cdef Receive reply = self.reply
        if reply is None:
            return 0
        if self.send is not None and self.send.state == FAILED:
            self.reply = None
            reply.cancel()
            return self.fail(self.explain(self.send.outcome, False))
        if reply.state == PENDING:
            return 0
        self.reply = None
        if self.span:  # The call may have been made before the handshake.
            set_span_peer(self.span, self.peer.uid())
        if self.send is not None and self.send.state == PENDING:  # the connection is ending
            if self.abandoned:
                self.send.set_abandoned(True)
            else:
                self.send.cancel()  # to give the arguments back
        if reply.state != FINISHED:
            if self.abandoned and self.peer.closed_here:
                return self.finish(None)  # only the result is lost, which nobody wanted
            return self.fail(self.explain(reply.outcome, True))
        try:
            answer = reply.consume()
        except Exception as error:
            return self.fail(error.with_traceback(None))
        if type(answer) is list and len(<list>answer) == 1:
            return self.finish((<list>answer)[0])
        return self.fail(self.remote_error(answer))

    cdef object explain(self, error, bint has_left):
        """The error of a call that got no reply. It says so if the call cannot have run."""
        if type(error) is not EndpointClosedError or self.peer.closed_here:
            return error
        if (
            not has_left or self.caller.peer_has_answered_all
            or self.caller.sender.peer_closed_before(self.messages_before)
        ):
            return unrun_call(str(error))
        return error

    cdef object remote_error(self, answer):
        peer = self.peer.name
        if answer is None:
            return unrun_call(f"{peer} is closing, so it did not run the call")
        if type(answer) is not list or [type(part) for part in answer] != [str] * 3:
            return self.peer.protocol_error("a malformed reply")
        type_name, text, trace = answer
        error = RemoteError(
            f"the call {self.handler_name!r} to {peer} raised {type_name}: {text}",
            type_name, trace,
        )
        error._text = text
        if trace:
            error.add_note(f"There:\n{trace.rstrip()}")
        return error

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.settle(CANCELLED, None)
        if self.send is not None and self.send.cancel():
            self.reply.cancel()
            self.reply = None
        else:
            # Not a message: the calls that wait for a busy handler may have used all the credit.
            self.peer.send_control(FRAME_CANCEL, 0, self.tag)
        return True


cdef list users_operations(list sends):
    """What the user started, behind these unfinished sends. Replies and items are not that."""
    cdef Send send
    cdef list operations = []
    for send in sends:
        if send.context == CONTEXT_CALLS:
            if not (<Call>send.waiter).is_internal:
                operations.append(send.waiter)
        elif send.context != CONTEXT_REPLIES and send.context != CONTEXT_ITEMS:
            operations.append(send)
    return operations


@cython.final
cdef class Caller:
    """Makes the calls to one peer."""

    def __cinit__(self, Sender sender, Receiver receiver):
        self.sender = sender
        self.receiver = receiver

    cdef inline void on_peer_closed(self, bint has_answered_all) noexcept:
        self.peer_has_answered_all = has_answered_all

    cdef Request call(self, name, tuple arguments, dict keywords, bint is_internal):
        if not isinstance(name, str):
            raise TypeError(f"a handler's name is a str, not a {type(name).__name__}")
        cdef str plain = str(name)
        return self.start(
            plain, code_of_name(plain), [plain, keywords or None, *arguments], is_internal
        )

    cdef Request start(self, str name, uint32_t code, list message, bint is_internal):
        cdef Call call = Call.__new__(Call)
        call.caller = self
        call.messages_before = self.sender.messages_sent
        call.peer = self.sender.peer
        call.scheduler = call.peer.scheduler
        call.is_internal = is_internal
        call.handler_name = name
        self.last_call += 1
        call.tag = <uint64_t>code << 32 | self.last_call
        if trace_spans != NULL and not is_internal:
            call.trace(SPAN_CALL, name, call.peer.uid(), call.tag, 0)
        try:
            call.send = operation_behind(self.sender.send(CONTEXT_CALLS, message, call.tag, LOCAL))
        except BaseException as error:
            call.end_trace(FAILED)
            if isinstance(error, TypeError):
                locate_in_call(error)
            raise
        enter_section()
        try:
            return self.await_reply(call)
        finally:
            leave_section()

    cdef Request await_reply(self, Call call):
        cdef Mailbox replies = self.receiver.mailbox_for(CONTEXT_REPLIES)
        call.reply = <Receive>operation_behind(
            start_receive(replies, RETURN_DATA, None, call.tag, None)
        )
        call.reply.set_waiter(call)
        if call.send is not None:
            call.send.set_waiter(call)
        request = new_request(call.scheduler, call)
        call.run()
        return request
