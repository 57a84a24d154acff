# One connection, whichever link carries it now. It hands each frame to the part that it is for.
#
# This is also where the engine learns that a peer has gone: a link that finds its socket closed or
# failed calls `on_link_failure`.


@cython.final
cdef class Channel(Sink):
    def __cinit__(self, Engine engine, endpoint, str peer_name):
        self.engine = engine
        self.peer = PeerLink(engine, endpoint, peer_name)
        self.sender = Sender(self.peer, engine.budget.max_message_bytes)
        self.receiver = Receiver(self.peer, engine.budget, engine.contexts)
        self.caller = Caller(self.sender, self.receiver)
        self.streams = StreamTable(self.sender, self.receiver)
        self.streaming_caller = StreamingCaller(self.caller, self.streams, engine.dispatcher)
        self.callee = Callee(engine.dispatcher, self.streams)
        self.receiver.mailbox_for(CONTEXT_CALLS).set_consumer(self.callee)

    cdef int attach(self, Link link) except -1:
        """Move to `link`, with whatever was waiting on the one before."""
        cdef Link previous = self.peer.link
        self.peer.set_link(link)
        link.bind(self.engine.links, self, previous)
        self.sender.release_held()
        return self.receiver.window.replenish()  # the first grant may have found the worker full

    # What the link calls.

    cdef int on_frame(self, Header* header, const char* payload) except -1:
        try:
            if header.kind == FRAME_MESSAGE:
                if self.receiver.window.is_open:
                    self.receiver.on_message(header, payload)
            elif header.kind == FRAME_DATA:
                self.receiver.on_data(header, payload)
            else:
                self.on_rare_frame(header, payload)
        except (ProtocolError, MemoryError) as error:
            self.peer.link.fail(error)
        return 0

    cdef int on_rare_frame(self, Header* header, const char* payload) except -1:
        cdef uint8_t kind = header.kind
        if kind in (FRAME_PULL, FRAME_ACK, FRAME_REFUSE):
            return self.sender.on_answer(kind, header.number)
        if kind == FRAME_CREDIT:
            return self.sender.on_credit(header.tag, header.number)
        if kind == FRAME_CLOSING:
            self.sender.on_peer_closing(header.tag)
            return self.streams.stop_sending()
        if kind == FRAME_CLOSE:
            self.caller.on_peer_closed(header.number == 1)
            self.peer.link.fail(EndpointClosedError(f"{self.peer.name} closed the endpoint"))
            return 0
        if kind == FRAME_CANCEL:
            return self.callee.cancel(header.tag)
        if FRAME_WINDOW <= kind <= FRAME_SKIP:
            return self.streams.on_frame(header)
        if kind not in (FRAME_BEGIN, FRAME_START, FRAME_ABORT, FRAME_REFUND, FRAME_FLUSH):
            raise self.protocol_error(f"a frame of unknown kind {kind}")
        if not self.receiver.window.is_open:
            return 0
        self.peer.limit_answers(self.engine.budget.message_limit)
        if kind == FRAME_BEGIN:
            return self.receiver.on_begin(header, payload)
        if kind == FRAME_START:
            return self.receiver.on_start(header)
        if kind == FRAME_ABORT:
            return self.receiver.on_abort(header)
        if kind == FRAME_FLUSH:
            return self.peer.send_control(FRAME_ACK, header.number, 0)
        return self.receiver.window.on_refund(header.tag)

    cdef Destination destination_of(self, uint32_t number):
        return <Destination>self.receiver.arriving.get(number)

    cdef object protocol_error(self, str what):
        return self.peer.protocol_error(what)

    cdef int on_link_failure(self, cause) except -1:
        cdef PeerLink peer = self.peer
        error = peer.endpoint._explain(cause)
        # A peer that has read our goodbye answers by hanging up, which is no failure of its own.
        cdef bint answered = peer.closed_here and peer.said_goodbye and peer.link.pending.size == 0
        peer.stop_control_frames()
        self.sender.end(self.receiver.error if answered else error)
        self.receiver.end(error, False)
        self.streams.stop_sending()
        self.streams.stop_receiving(error, False)
        if not isinstance(error, EndpointClosedError):
            self.callee.cancel_all()
        peer.endpoint._on_end(error)
        return 0

    # The steps of ending it here. aiocomm/core/connection.py puts them in order.

    cdef int refuse_operations(self, error) except -1:
        """What the user sees of closing, while remote memory still needs the peer's answers."""
        if self.peer.refusal is not None:
            return 0
        self.peer.refuse_operations(error)
        self.engine.reap()
        return self.receiver.empty_mailbox(self.receiver.mailbox_for(CONTEXT_MESSAGES), error)

    cdef int stop_receiving(self, error, bint tell_peer) except -1:
        """End this side's receives, drop all input, and take no new operation."""
        if self.peer.closed_here:
            return 0
        self.peer.close_here(error)
        self.streams.stop_sending()
        self.streams.stop_receiving(error, True)
        self.receiver.end(error, True)
        if tell_peer:
            self.peer.send_control(FRAME_CLOSING, 0, self.receiver.messages_received)
        return 0

    cdef list purge(self, error):
        """Fail the sends whose payload has not started. Returns their requests, oldest first."""
        cdef Operation operation
        cdef list sends = self.sender.take_unstarted_sends()
        cdef list operations = users_operations(sends)
        self.sender.fail_purged(sends, error)
        for operation in operations:
            operation.set_abandoned(False)
            operation.fail(error)
        requests = [request_of(operation) for operation in operations]
        for request in requests:
            (<Request>request).notice()
        return requests

    cdef int fail_everything(self, error) except -1:
        """Fail whatever still waits on the link, which is about to be destroyed."""
        self.peer.stop_control_frames()
        self.peer.link.mark_broken()
        self.sender.end(error)
        return self.receiver.end(error, False)
