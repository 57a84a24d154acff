@cython.final
cdef class Receiver(Inflow):
    cdef ContextTable contexts
    cdef dict mailboxes  # by context
    cdef Mailbox recent_mailbox
    cdef dict stream_mailboxes  # by the stream's number

    cdef inline Mailbox mailbox_for(self, uint32_t number)
    cdef Mailbox look_up_mailbox(self, uint32_t number)

    cdef int check_envelope(self, Header* header, Envelope* envelope) except -1
    cdef inline InboundMessage admit(self, Header* header, Envelope* envelope)
    cdef InboundMessage admit_item(self, Header* header, Envelope* envelope, uint64_t charge)
    cdef int on_message(self, Header* header, const char* payload) except -1
    cdef int on_begin(self, Header* header, const char* payload) except -1
    cdef int on_start(self, Header* header) except -1
    cdef int on_data(self, Header* header, const char* payload) except -1
    cdef int on_abort(self, Header* header) except -1

    cdef int drop_messages(self, Mailbox only, bint whole_too) except -1
    cdef int empty_mailbox(self, Mailbox mailbox, error) except -1
    cdef int leave_context(self, Context context) except -1
    cdef int end(self, error, bint drop_unread) except -1
