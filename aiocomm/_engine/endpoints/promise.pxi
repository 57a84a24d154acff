# An operation that Python code completes, so that a pool's call is a request like any other.


class CarriedError(Exception):
    """A failed request raises a copy of its error, and a user's exception may not survive that."""


def carried_error(carrier):
    return carrier.args[0].with_traceback(None)


@cython.final
cdef class Promise(Operation):
    def __cinit__(self, Engine engine not None, convert, on_cancel):
        self.scheduler = engine
        self.convert = convert
        self.on_cancel = on_cancel

    def make_request(self):
        cdef Request request = new_request(self.scheduler, self)
        request.rewrite_errors_with(carried_error)
        return request

    def expect_from(self, EndpointBase endpoint not None):
        """An awaiter that spins will poll this endpoint."""
        self.peer = endpoint.channel.peer

    def set_result(self, unconverted):
        self.conclude(FINISHED, unconverted)

    def set_error(self, error):
        self.conclude(FAILED, CarriedError(error))

    cdef int conclude(self, State state, outcome) except -1:
        enter_section()
        try:
            self.on_cancel = self.peer = None
            return self.settle(state, outcome)
        finally:
            leave_section()

    cdef str name(self):
        return "call"

    cdef Pollable source(self):
        return None if self.peer is None or self.peer.link.broken else self.peer.link

    cdef bint is_open_ended(self) noexcept:
        return self.peer is None

    cdef bint cancel(self) except -1:
        if self.state != PENDING or not self.on_cancel():
            return False
        self.conclude(CANCELLED, None)
        return True

    cdef object claim(self):
        cdef aio_suspension suspension
        if self.convert is not None:
            suspension = suspend_sections()  # it runs the user's code
            try:
                self.outcome = self.convert(self.outcome)
            finally:
                resume_sections(suspension)
            self.convert = None
        return self.outcome
