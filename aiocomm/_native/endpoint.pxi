# The compiled bases of Worker and Endpoint, so that a call from Python enters C directly.


cdef class Receiver:
    cdef readonly Engine _engine
    cdef public object _unsupported  # why messages cannot be used at all
    cdef Mailbox mailbox

    cdef inline int check_open(self) except -1:
        cdef Channel channel = self.mailbox.channel
        if self._unsupported is not None:
            raise NotSupportedError(self._unsupported)
        if channel is None:
            if self.mailbox.context.error is not None:
                raise StateError("the worker is closed")
        elif channel.closed_here:
            raise fresh_copy(channel.receive_error)
        return 0

    def recv(self, tag=0, *, mask=None):
        """Receive the oldest message whose tag equals `tag` on the bits of `mask`.

        Cancelling loses nothing: a message is consumed only when the await returns it.
        """
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv, (tag,), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, RETURN_DATA, None, tag, mask)

    def recv_message(self, tag=0, *, mask=None):
        """Like `recv`, with the tag and the source: `Message(data, tag, source)`."""
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_message, (tag,), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, RETURN_MESSAGE, None, tag, mask)

    def recv_into(self, buffer, tag=0, *, mask=None):
        """Fill `buffer`, in C order, from a bytes-like or array message. Gives a `Status`.

        A message that does not fit stays queued. So does one whose receive is cancelled, and the
        buffer's contents are then unspecified.
        """
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_into, (buffer, tag), {"mask": mask})
        self.check_open()
        return start_receive(self.mailbox, FILL_BUFFER, buffer, tag, mask)

    def recv_many(self, buffer, tag=0):
        """Pack all waiting messages that fit into `buffer`, at least one. Gives their memoryviews.

        Cancelling loses nothing.
        """
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.recv_many, (buffer, tag))
        self.check_open()
        return start_receive(self.mailbox, FILL_WITH_MANY, buffer, tag, None)

    def probe(self, tag=0, *, mask=None):
        """The `Status` of the message that `recv` would take, or None. It consumes nothing."""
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


cdef class WorkerBase(Receiver):
    cdef readonly Context _context

    def __cinit__(self):
        self._engine = Engine.__new__(Engine)
        self._context = self._engine.open_context()
        self.mailbox = self._context.anyone


cdef class EndpointBase(Receiver):
    cdef readonly Channel _channel

    def __init__(self, Engine engine not None, Link link not None, str peer_name):
        self._engine = engine
        self._channel = Channel(engine, self, peer_name)
        self._channel.attach(link)
        self.mailbox = self._channel.mailbox_for(0)

    def send(self, data, tag=0, *, complete="local"):
        """Send bytes, an array, or a structure of these and plain values.

        It is done when the bytes have left this process (`complete="local"`), when the peer's
        worker has them (`"delivered"`), or when a receive has matched them (`"matched"`).
        A cancelled send arrives whole or not at all.
        """
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.send, (data, tag), {"complete": complete})
        self.check_open()
        return start_send(self._channel, 0, data, tag, complete)

    def send_nowait(self, data, tag=0):
        """Send now, or raise `WouldBlockError` having sent nothing."""
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.send_nowait, (data, tag))
        self.check_open()
        send_now(self._channel, 0, data, tag)

    def flush(self):
        """Wait until the peer's worker has every earlier message. Cancelling affects no send."""
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.flush)
        if self._channel.closed_here:
            raise fresh_copy(self._channel.receive_error)
        return start_flush(self._channel, True)
