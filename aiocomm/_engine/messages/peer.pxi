# What both directions of a connection share: the link that carries it now, and control frames.

cdef enum:
    FRAMES_PER_TRANSFER = 4  # that ask for an answer: BEGIN, START, ABORT and REFUND
    MAX_UNANSWERED_FLUSHES = 65536


cdef class Control(Outgoing):
    """A frame with no payload."""

    cdef int retry(self) except -1:
        return NO_RESOURCE if self.peer.link.put(&self.header, NULL) == NO_RESOURCE else OK


@cython.final
cdef class PeerLink:
    def __cinit__(self, Scheduler scheduler, endpoint, str name):
        self.scheduler = scheduler
        self.endpoint = endpoint
        self.name = name

    cdef inline void set_link(self, Link link) noexcept:
        self.link = link

    cdef inline void set_name(self, str name) noexcept:
        self.name = name

    cdef inline void set_job_rank(self, rank) noexcept:
        self.job_rank = rank

    cdef inline void refuse_operations(self, error) noexcept:
        self.refusal = error

    cdef inline void close_here(self, error) noexcept:
        self.closed_here = True
        self.refusal = error

    cdef inline void stop_control_frames(self) noexcept:
        self.said_goodbye = True

    cdef uint64_t uid(self) except? 0:
        """That of the peer's worker, or 0 before the handshake."""
        return 0 if self.endpoint is None else self.endpoint.peer.uid

    cdef object protocol_error(self, str what):
        return ProtocolError(f"{self.name} broke the protocol by sending {what}")

    cdef inline Control new_control(self, uint8_t kind, uint32_t number, uint64_t value):
        cdef Control control = Control.__new__(Control)
        control.peer = self
        control.header = make_header(kind, number, value)
        return control

    cdef int send_control(self, uint8_t kind, uint32_t number, uint64_t value) except -1:
        return self.submit_control(self.new_control(kind, number, value))

    cdef int send_header(self, Header header) except -1:
        cdef Control control = self.new_control(0, 0, 0)
        control.header = header
        return self.submit_control(control)

    cdef int submit_control(self, Control control) except -1:
        if self.said_goodbye:
            return 0
        self.link.submit(control)
        if control.queue is not None and not self.is_stuck():
            self.stuck_control = control
            self.frames_while_stuck = 0
        return 0

    cdef inline bint is_stuck(self) noexcept:
        return self.stuck_control is not None and self.stuck_control.queue is not None

    cdef int limit_answers(self, int64_t message_limit) except -1:
        """Count a frame that asks for an answer, and raise if the answers are piling up.

        An honest peer that reads nothing runs out of credit long before this limit.
        """
        if not self.is_stuck():
            return 0
        self.frames_while_stuck += 1
        if self.frames_while_stuck > FRAMES_PER_TRANSFER * message_limit + MAX_UNANSWERED_FLUSHES:
            raise self.protocol_error("request after request without reading the answers")
        return 0
