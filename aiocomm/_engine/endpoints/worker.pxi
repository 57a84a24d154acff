# The compiled base of Worker, and the receives that it shares with Endpoint. Being compiled lets a
# call from Python enter C directly. The methods are documented in aiocomm/_fast.pyi.


cdef class ReceiveBase:
    cdef inline int check_open(self) except -1:
        cdef Inflow inflow = self.mailbox.inflow
        if self._unsupported is not None:
            raise NotSupportedError(self._unsupported)
        if inflow is None:
            if self.mailbox.context.error is not None:
                raise StateError("the worker is closed")
        elif inflow.peer.refusal is not None:
            raise fresh_copy(inflow.peer.refusal)
        return 0

    def recv(self, tag=0, *, mask=None):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv, (tag,), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, RETURN_DATA, None, tag, mask)

    def recv_message(self, tag=0, *, mask=None):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_message, (tag,), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, RETURN_MESSAGE, None, tag, mask)

    def recv_into(self, buffer, tag=0, *, mask=None):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_into, (buffer, tag), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, FILL_BUFFER, buffer, tag, mask)

    def recv_many(self, buffer, tag=0):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_many, (buffer, tag))
        self.check_open()
        return start_receive(self.mailbox, FILL_WITH_MANY, buffer, tag, None)

    def probe(self, tag=0, *, mask=None):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.probe, (tag,), {"mask": mask})
        self.check_open()
        return probe(self.mailbox, tag, mask)

    def __aiter__(self):
        return self

    def __anext__(self):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.__anext__)
        if self._unsupported is not None:
            raise NotSupportedError(self._unsupported)
        return start_receive(self.mailbox, ITERATE, None, 0, None)


cdef class WorkerBase(ReceiveBase):
    def __cinit__(self):
        self._engine = Engine.__new__(Engine)
        self._context = self._engine.open_context()  # CONTEXT_MESSAGES
        self._engine.open_context()  # CONTEXT_CALLS
        self._engine.open_context()  # CONTEXT_REPLIES
        self._engine.open_context()  # CONTEXT_ITEMS
        self.mailbox = self._context.anyone
