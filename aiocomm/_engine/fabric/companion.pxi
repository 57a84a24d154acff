# The TCP connection that stays open beside a link over a fabric.
#
# Its end shows that the peer has died or fallen silent, as on any TCP link. It also carries the
# packets that the fabric has not, and a few frames between the two links.


cdef class AccompaniedLink(Link):
    cdef int on_companion_frame(self, Header* header, const char* payload) except -1:
        raise NotImplementedError

    cdef int on_companion_failure(self, cause) except -1:
        raise NotImplementedError


@cython.final
cdef class CompanionFrame(Outgoing):
    cdef int retry(self) except -1:
        cdef Link link = self.companion.link
        cdef aio_span span
        aio_span_flat(&span, PyBytes_AS_STRING(self.payload), self.header.length)
        cdef aio_cursor cursor = aio_cursor(&span, 1, 0)
        cdef int status = link.put(&self.header, &cursor)
        if status == NO_RESOURCE:
            return status
        if status == IN_PROGRESS:
            link.borrow_from(self)
        elif link.resuming:
            self.frame_left()
        return OK

    cdef int frame_left(self) except -1:
        cdef Link owner = self.companion.owner
        return 0 if owner is None else owner.wait_for_room()


@cython.final
cdef class Companion(Sink):
    def __cinit__(self, SocketLink link not None, AccompaniedLink owner):
        self.link, self.owner = link, owner

    def destroy(self):
        self.owner = None
        self.link.destroy()

    cdef int send(self, uint8_t kind, uint32_t number, bytes payload) except -1:
        cdef CompanionFrame frame = CompanionFrame.__new__(CompanionFrame)
        frame.companion, frame.payload = self, payload
        frame.header = make_header(kind, number, 0)
        frame.header.length = len(payload)
        return self.link.submit(frame)

    cdef inline bint is_clear(self) noexcept:
        """Whether the kernel has all that was sent."""
        return self.link.pending.size == 0 and self.link.takes_at_once(0)

    cdef int on_frame(self, Header* header, const char* payload) except -1:
        return self.owner.on_companion_frame(header, payload)

    cdef Destination destination_of(self, uint32_t number):
        return None

    cdef int on_link_failure(self, cause) except -1:
        return self.owner.on_companion_failure(cause)

    cdef object protocol_error(self, str what):
        return self.owner.sink.protocol_error(what)
