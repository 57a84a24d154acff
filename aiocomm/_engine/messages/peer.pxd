cdef class Control(Outgoing):
    cdef PeerLink peer
    cdef Header header


@cython.final
cdef class PeerLink:
    cdef Scheduler scheduler
    cdef Link link
    cdef object endpoint
    cdef str name
    cdef object job_rank

    cdef object refusal  # why the user can start nothing more
    cdef bint closed_here
    cdef bint said_goodbye

    cdef Control stuck_control  # one that found no room, and may have gone since
    cdef int64_t frames_while_stuck

    cdef inline void set_link(self, Link link) noexcept
    cdef inline void set_name(self, str name) noexcept
    cdef inline void set_job_rank(self, rank) noexcept
    cdef inline void refuse_operations(self, error) noexcept
    cdef inline void close_here(self, error) noexcept
    cdef inline void stop_control_frames(self) noexcept
    cdef uint64_t uid(self) except? 0
    cdef object protocol_error(self, str what)
    cdef inline Control new_control(self, uint8_t kind, uint32_t number, uint64_t value)
    cdef int send_control(self, uint8_t kind, uint32_t number, uint64_t value) except -1
    cdef int send_header(self, Header header) except -1
    cdef int submit_control(self, Control control) except -1
    cdef inline bint is_stuck(self) noexcept
    cdef int limit_answers(self, int64_t message_limit) except -1
