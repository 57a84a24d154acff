cdef class SocketLink(Link):
    cdef readonly object socket
    cdef int descriptor

    cdef char opening[MAX_OPENING]
    cdef size_t opening_size

    # The frame that the kernel has not taken all of: a staged part, then a borrowed part.
    cdef char* staged
    cdef iovec unsent[2]
    cdef bytes rescued
    cdef bint watching_room
    cdef object linger_timer
    cdef bint is_corked

    # Bytes read and not yet handed over.
    cdef char* inbox
    cdef size_t inbox_start, inbox_end
    cdef Header streaming  # the FRAME_DATA that is arriving; its length is what remains
    cdef bint after_data
    cdef object end_cause
    # While Python reads, another thread may take the user's buffer back, so it is not read into.
    cdef bint reads_through_python

    # uvloop signals a socket that has an error only once, however much is left to read. So after a
    # signal the link does not sleep until it has seen the socket empty.
    cdef bint signalled, emptying

    cdef int note_end(self, int code) except -1
    cdef int stop_watching(self) except -1
    cdef bint has_work(self) noexcept

    cdef size_t shape_data_frame(self, Header* header, aio_cursor* payload,
                                 const char** borrowed) noexcept
    cdef bint all_written(self) noexcept
    cdef bint write(self) except -1
    cdef int note_write_error(self, int code) except -1
    cdef bint write_rest(self) except -1
    cdef int forget_unsent(self) except -1
    cdef int watch_room(self, bint wanted) except -1

    cdef bint read(self) except -1
    cdef inline void return_inbox(self) noexcept
    cdef bint has_frame(self) noexcept
    cdef int hand_over(self) except -1
    cdef bint receive(self, bint* drained) except -1
    cdef ssize_t read_some(self, char* destination, size_t room) except -1
    cdef size_t make_room(self) except 0
