@cython.final
cdef class StreamingCall(Operation):
    cdef Call call
    cdef Inlet results
    cdef Spout upload
    cdef object task  # it pours the upload

    cdef int conclude(self, State state, outcome) except -1


@cython.final
cdef class StreamingCaller:
    cdef Caller caller
    cdef StreamTable streams
    cdef Dispatcher dispatcher
    cdef list early_calls  # made before the handshake, which says whether the peer has streams
    cdef bint peer_lacks_streams

    cdef object call(self, name, str kind, tuple arguments, dict keywords, upload_place)
    cdef object start(self, Call call, Terms terms, Inlet results, Spout upload, items)
    cdef object unsupported(self)
    cdef int on_handshake(self, bint peer_has_streams) except -1
