cdef class Consumer:
    cdef int on_queued(self, InboundMessage message) except -1
    cdef int on_dropped(self, InboundMessage message) except -1


cdef class Gate(Operation):
    cdef int admit(self, InboundMessage item) except -1
    cdef int pull_ahead(self) except -1
    cdef int on_gone(self, InboundMessage item) except -1


@cython.final
cdef class ContextTable:
    cdef LinkSet links
    cdef dict by_number
    cdef uint32_t next_number

    cdef Context open(self, dict ranks)


@cython.final
cdef class Context:
    cdef ContextTable table
    cdef Scheduler scheduler
    cdef readonly uint32_t number
    cdef dict ranks  # by a peer's rank in the job: its rank here
    cdef Mailbox anyone  # receives from any source
    cdef Queue waiting  # mailboxes with unread messages, the longest unserved first
    cdef object error

    cdef int close(self, error) except -1


@cython.final
cdef class Mailbox(Entry):
    cdef Context context
    cdef Inflow inflow
    cdef Queue posted, masked, unread
    cdef Consumer consumer
    cdef Gate gate  # if it is a stream's
    cdef object ending  # what a stream's receives raise once they find nothing
    cdef bint is_shut  # nothing more will be read from it
    cdef Recipient spare_receive
    cdef object last_status  # the next is usually equal
    cdef uint64_t last_tag, last_size

    cdef inline void set_consumer(self, Consumer consumer) noexcept
    cdef inline void set_gate(self, Gate gate) noexcept
    cdef inline void set_spare_receive(self, Recipient receive) noexcept
    cdef inline object status_of(self, InboundMessage message)
    cdef object source(self)
    cdef object end_error(self)

    cdef inline bint has_receives(self) noexcept
    cdef inline Recipient older_receive(self, uint64_t tag, Recipient best)
    cdef int offer(self, InboundMessage message) except -1
    cdef int remove(self, InboundMessage message) except -1
    cdef int drop(self, InboundMessage message) except -1
    cdef int put_back(self, InboundMessage message) except -1

    cdef InboundMessage find(self, uint64_t tag, uint64_t mask)
    cdef int post(self, Recipient receive) except -1
    cdef int fail_receives(self, error) except -1
    cdef int end(self, error) except -1
    cdef int shut(self, error) except -1
    cdef int poll(self) except -1
    cdef object probe(self, uint64_t tag, uint64_t mask)


cdef Mailbox mailbox_of(InboundMessage message)
cdef int drop_message(InboundMessage message) except -1
