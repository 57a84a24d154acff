@cython.final
cdef class Call(Operation):
    cdef Caller caller
    cdef PeerLink peer
    cdef Operation send
    cdef Receive reply
    cdef str handler_name
    cdef bint is_internal
    cdef uint64_t messages_before  # how many had been sent to the peer when it was made

    cdef object explain(self, error, bint has_left)
    cdef object remote_error(self, answer)


@cython.final
cdef class Caller:
    cdef Sender sender
    cdef Receiver receiver
    cdef uint32_t last_call
    cdef bint peer_has_answered_all  # it has closed, and replied to every call that it ran

    cdef inline void on_peer_closed(self, bint has_answered_all) noexcept
    cdef Request call(self, name, tuple arguments, dict keywords, bint is_internal)
    cdef Request start(self, str name, uint32_t code, list message, bint is_internal)
    cdef Request await_reply(self, Call call)


cpdef uint32_t code_of_name(str name) except? 0
cdef list users_operations(list sends)
