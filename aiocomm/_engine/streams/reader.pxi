# The user's handles on an Inlet. Their methods are documented in aiocomm/_fast.pyi.


cdef class Stream:
    def __init__(self):
        raise TypeError("streams come from Endpoint.stream and Endpoint.subscribe")

    def __del__(self):
        if self.inlet is not None and self.inlet.is_open and not self.inlet.scheduler.forked:
            self.inlet.scheduler.cancel_soon(self.inlet)

    __class_getitem__ = classmethod(types.GenericAlias)

    def __repr__(self):
        state = "" if self.inlet.is_open else ", ended"
        return f"<{type(self).__name__} from {self.inlet.receiver.peer.name}{state}>"

    def __aiter__(self):
        return self

    def __anext__(self):
        if not self.inlet.scheduler.on_thread():
            return self.inlet.scheduler.call_on_thread(self.__anext__)
        return start_receive(self.inlet.mailbox, NEXT_ITEM, self, ANY, None)

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, traceback):
        self.close()

    async def aclose(self):
        self.close()

    def _close(self):
        self.close()

    cdef int close(self) except -1:
        cdef Scheduler scheduler = self.inlet.scheduler
        if scheduler.forked:
            return 0
        # The garbage collector closes coroutines, at any moment and on any thread.
        if not scheduler.on_thread():
            return scheduler.cancel_soon(self.inlet)
        enter_section()
        try:
            return self.inlet.cancel()
        finally:
            leave_section()


@cython.final
cdef class Subscription(Stream):
    @property
    def skipped(self):
        return self.inlet.skipped

    async def __aenter__(self):
        try:
            await request_of(self.inlet)
        except BaseException:
            self.close()
            raise
        return self


cdef Stream reader_of(Inlet inlet, bint is_subscription):
    cdef Stream stream
    if is_subscription:
        stream = Subscription.__new__(Subscription)
    else:
        stream = Stream.__new__(Stream)
    stream.inlet = inlet
    return stream
