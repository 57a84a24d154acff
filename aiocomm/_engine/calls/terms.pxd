cdef str ONE_RESULT, MANY_RESULTS, WAIT_WHEN_SLOW, SKIP_WHEN_SLOW


@cython.final
cdef class Terms:
    cdef str name, kind
    cdef uint32_t number
    cdef uint32_t window_items, window_bytes  # of the results
    cdef object upload_place  # the position or the keyword of the async iterable, or None

    cdef inline bint subscribes(self) noexcept
    cdef list written(self)


cdef Terms new_terms(str name, str kind, uint32_t number, Inlet results, upload_place)
cdef Terms read_terms(list call)
cdef object find_upload(tuple arguments, dict keywords)
