cdef class Outlet(Operation):
    cdef Sender sender
    cdef dict siblings  # the peer's open outlets, by number
    cdef uint32_t number
    cdef bint is_open
    cdef object task  # it serves the stream, and is cancelled if the stream is cut short

    cdef int64_t items, bytes  # what is left of the window; one item may overdraw the bytes
    cdef Send send  # of the latest item, until that has left

    cdef int open(self, Sender sender, dict siblings, uint32_t number, int64_t items,
                  int64_t size) except -1
    cdef inline void set_task(self, task) noexcept
    cdef inline bint has_room(self) noexcept
    cdef inline bint is_moving(self) noexcept

    @cython.final
    cdef int put(self, Item item, Meanwhile meanwhile) except -1

    @cython.final
    cdef int on_window(self, uint32_t items, uint64_t size) except -1
    cdef int on_change(self) except -1
    cdef int close(self) except -1
