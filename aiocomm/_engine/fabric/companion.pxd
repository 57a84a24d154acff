cdef enum:  # the kinds of frame on the TCP connection beside a fabric
    FRAME_PACKET = 40  # its payload is a packet, on its detour
    FRAME_PING = 41
    FRAME_PONG = 42  # its `number` is that of the latest probe that has come over the fabric
    FRAME_MOVED = 43  # its payload is the sender's new address on the fabric
    FRAME_BELL = 44


@cython.final
cdef class CompanionFrame(Outgoing):
    cdef Companion companion
    cdef Header header
    cdef bytes payload


cdef class AccompaniedLink(Link):
    cdef int on_companion_frame(self, Header* header, const char* payload) except -1
    cdef int on_companion_failure(self, cause) except -1


@cython.final
cdef class Companion(Sink):
    cdef SocketLink link
    cdef AccompaniedLink owner

    cdef int send(self, uint8_t kind, uint32_t number, bytes payload) except -1
    cdef inline bint is_clear(self) noexcept
