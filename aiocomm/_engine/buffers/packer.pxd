cdef class Packer:
    cdef uint8_t* data
    cdef size_t size, capacity

    cdef int grow(self, size_t needed) except -1
    cdef inline uint8_t* extend(self, size_t size) except NULL
    cdef bytes take_packed(self)

    cdef inline int write_head(self, uint8_t code, uint64_t field, int width) except -1

    @cython.final
    cdef int write_size(self, uint8_t code, int width, size_t size) except -1
    cdef inline int write_array_head(self, size_t count) except -1
    cdef inline int write_map_head(self, size_t count) except -1
    cdef inline int write_tuple_head(self, size_t count) except -1

    @cython.final
    cdef int write_int(self, number) except -1

    @cython.final
    cdef int write_str(self, text) except -1

    @cython.final
    cdef int write_bytes(self, const aio_span* span) except -1
    cdef inline bint write_scalar(self, item) except -1
    cdef int write_long_int(self, number) except -1
    cdef int write_plain(self, item) except -1
    cdef int write_extension(self, int code, tuple fields) except -1


cdef object plain_scalar(item)
