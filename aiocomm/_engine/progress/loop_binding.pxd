cdef class LoopBinding:
    cdef readonly object loop, options
    cdef readonly bint forked, has_left_loop
    cdef readonly int codec
    cdef readonly unsigned long thread
    cdef public uint64_t uid  # the worker's

    cdef int bind(self, options) except -1
    cdef inline bint on_thread(self) noexcept
    cpdef check_usable(self)
    cdef int check_other_thread(self) except -1
    cpdef check_loop(self)
    cdef inline bint can_wake(self, future) except -1
    cpdef bint call_from_finalizer(self, callback) except -1
    cpdef call_on_thread(self, function, tuple arguments=*, dict keywords=*)
    cdef int block_on(self, future, timeout) except -1
