cdef class Unpacker:
    cdef const uint8_t* position
    cdef const uint8_t* end
    cdef size_t items_left  # that containers may yet claim; each item takes a byte at least
    cdef bint is_in_extension

    cdef object unpack(self, bytes packed)
    cdef object extension(self, int code, fields)
    cdef object instance(self, name, state)

    cdef inline const uint8_t* take(self, size_t size) except NULL
    cdef inline uint64_t read_field(self, int width) except? 0xC1
    cdef inline int claim_items(self, size_t count, int depth) except -1

    @cython.final
    cdef object read(self, int depth)
    cdef inline object read_signed(self, int width)
    cdef inline object read_float(self, int width)
    cdef inline object read_str(self, size_t size)
    cdef inline object read_key(self, int depth)

    @cython.final
    cdef object read_array(self, size_t count, int depth)

    @cython.final
    cdef object read_map(self, size_t count, int depth)

    @cython.final
    cdef object read_extension(self, size_t size)
