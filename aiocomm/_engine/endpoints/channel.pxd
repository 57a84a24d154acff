@cython.final
cdef class Channel(Sink):
    cdef Engine engine
    cdef PeerLink peer
    cdef Sender sender
    cdef Receiver receiver
    cdef StreamTable streams
    cdef Caller caller
    cdef StreamingCaller streaming_caller
    cdef Callee callee

    cdef int attach(self, Link link) except -1

    cdef int on_rare_frame(self, Header* header, const char* payload) except -1

    cdef int refuse_operations(self, error) except -1
    cdef int stop_receiving(self, error, bint tell_peer) except -1
    cdef list purge(self, error)
    cdef int fail_everything(self, error) except -1
