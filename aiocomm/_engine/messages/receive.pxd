cdef enum:
    COPY_CHUNK = 256 * KiB  # between two looks at the clock

cdef enum Style:
    RETURN_DATA, RETURN_MESSAGE, ITERATE, NEXT_ITEM, FILL_BUFFER, FILL_WITH_MANY


@cython.final
cdef class Receive(Recipient):
    cdef Mailbox mailbox
    cdef Style style
    cdef bint is_last_chance
    cdef object buffer  # or for NEXT_ITEM the stream, which would be cancelled if it were dropped
    cdef object given  # what filling the buffer gives, if not the message's status
    cdef object staging  # if the buffer stands in for a device array
    cdef Layout layout
    cdef uint64_t copied  # of the part that the message had stored before it was matched

    cdef inline void give_when_filled(self, result) noexcept
    cdef int let_go_of_buffer(self) except -1
    cdef inline bint plainly_fits(self, InboundMessage message) noexcept
    cdef object objection(self, InboundMessage message, size_t room)
    cdef inline bint must_swap(self, InboundMessage message) noexcept
    cdef object decode(self, InboundMessage message)
    cdef object consume(self)
    cdef list take_waiting(self, size_t used)


cdef Receive new_receive(Mailbox mailbox, Style style)
cdef Receive prepare_receive(Mailbox mailbox, Style style, buffer, tag, mask)
cdef int poll_for(Receive receive) except -1
cdef Request start_receive(Mailbox mailbox, Style style, buffer, tag, mask)
cdef Receive post_receive(Mailbox mailbox, uint64_t tag, char* data, size_t size)
cdef object probe(Mailbox mailbox, tag, mask)
