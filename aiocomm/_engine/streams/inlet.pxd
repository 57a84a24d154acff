cdef enum:
    # A stream of each kind starts with about this share of what the others have left.
    SHARE_OF_STREAM = 512
    SHARE_OF_SUBSCRIPTION = 16
    ITEMS_WHEN_SKIPPING = 128
    MOST_WINDOW_ITEMS = 4096
    MOST_WINDOW_BYTES = 4 * MiB

# The tag of an item has this bit if the item used up its stream's window.
cdef uint64_t FILLS_WINDOW


@cython.final
cdef class Allowance:
    cdef int64_t items, bytes


@cython.final
cdef class Inlet(Gate):
    cdef Receiver receiver
    cdef Allowance allowance
    cdef uint32_t number
    cdef Mailbox mailbox
    cdef Operation call  # which has asked for the items, if that was on this side
    cdef bint is_open, skips
    cdef uint64_t skipped

    cdef int64_t window_items, window_bytes
    cdef int64_t unread_items, unread_bytes
    cdef int64_t due_items, due_bytes  # room in the window that the peer has not been told of
    cdef InboundMessage latest

    cdef inline void set_call(self, Operation call) noexcept
    cdef void widen(self, int64_t items, int64_t size) noexcept
    cdef int grant(self) except -1
    cdef int announce_window(self) except -1
    cdef int on_skip(self, uint64_t count) except -1
    cdef int drop_latest(self) except -1
    cdef int end(self, error) except -1
    cdef int shut(self, error) except -1
    cdef int retire(self) except -1


cdef Inlet new_inlet(Receiver receiver, Allowance allowance, uint32_t number, int share,
                     bint skips)
