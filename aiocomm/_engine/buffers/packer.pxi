# Writes msgpack, choosing the shortest form of each value as the msgpack package does.

cdef enum:
    FIRST_PACKER_CAPACITY = 4 * KiB
    LONGEST_EXTENSION_HEAD = 6


@cython.no_gc
cdef class Packer:
    def __dealloc__(self):
        free(self.data)

    cdef int grow(self, size_t needed) except -1:
        cdef size_t capacity = max(needed, 2 * self.capacity, <size_t>FIRST_PACKER_CAPACITY)
        cdef uint8_t* grown = <uint8_t*>realloc(self.data, capacity)
        if grown == NULL:
            raise MemoryError(f"cannot allocate {capacity} bytes")
        self.data, self.capacity = grown, capacity
        return 0

    cdef inline uint8_t* extend(self, size_t size) except NULL:
        """Append `size` bytes, for the caller to fill."""
        if self.size + size > self.capacity:
            self.grow(self.size + size)
        self.size += size
        return self.data + self.size - size

    cdef bytes take_packed(self):
        """What has been written. The packer starts afresh."""
        cdef bytes packed = PyBytes_FromStringAndSize(<char*>self.data, self.size)
        self.size = 0
        return packed

    # Heads.

    cdef inline int write_head(self, uint8_t code, uint64_t field, int width) except -1:
        cdef uint8_t* head = self.extend(1 + width)
        cdef int index
        head[0] = code
        for index in range(width):
            head[width - index] = <uint8_t>(field >> 8 * index)
        return 0

    @cython.final
    cdef int write_size(self, uint8_t code, int width, size_t size) except -1:
        """Use the first code that can hold `size`, in the run that starts with `width` bytes."""
        if size > UINT32_MAX:
            raise LimitError("a str or container passes the limit of 2**32 - 1 bytes or items")
        while size >> 8 * width:
            code += 1
            width *= 2
        return self.write_head(code, size, width)

    cdef inline int write_array_head(self, size_t count) except -1:
        if count < 16:
            return self.write_head(PACKED_FIXARRAY + count, 0, 0)
        return self.write_size(PACKED_ARRAY16, 2, count)

    cdef inline int write_map_head(self, size_t count) except -1:
        if count < 16:
            return self.write_head(PACKED_FIXMAP + count, 0, 0)
        return self.write_size(PACKED_MAP16, 2, count)

    cdef inline int write_tuple_head(self, size_t count) except -1:
        self.write_array_head(1 + count)
        return self.write_head(PACKED_EXT8, EXT_TUPLE, 2)  # a size of 0, and then the code

    # Values.

    @cython.final
    cdef int write_int(self, number) except -1:
        cdef int overflow = 0, step = 0
        cdef int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow)
        if overflow:
            if overflow < 0 or number > UINT64_MAX:
                return self.write_long_int(number)
            return self.write_head(PACKED_UINT8 + 3, PyLong_AsUnsignedLongLong(number), 8)
        if -32 <= value < 128:
            return self.write_head(<uint8_t>value, 0, 0)
        cdef uint64_t bits_needed = <uint64_t>value if value > 0 else <uint64_t>~value << 1
        while step < 3 and bits_needed >> (8 << step):
            step += 1
        return self.write_head(
            (<int>PACKED_UINT8 if value > 0 else <int>PACKED_INT8) + step, value, 1 << step
        )

    cdef int write_long_int(self, number) except -1:
        raise TypeError("msgpack has no form for an int that needs more than 64 bits")

    @cython.final
    cdef int write_str(self, text) except -1:
        cdef Py_ssize_t size
        cdef const char* characters = ascii_of(text, &size)
        if characters == NULL:
            encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass")
            characters, size = PyBytes_AS_STRING(encoded), PyBytes_GET_SIZE(encoded)
        if size < 32:
            self.write_head(PACKED_FIXSTR + size, 0, 0)
        else:
            self.write_size(PACKED_STR8, 1, size)
        memcpy(self.extend(size), characters, size)
        return 0

    @cython.final
    cdef int write_bytes(self, const aio_span* span) except -1:
        self.write_size(PACKED_BIN8, 1, span.nbytes)
        if span.nbytes:
            aio_span_read(span, 0, <char*>self.extend(span.nbytes), span.nbytes)
        return 0

    cdef inline bint write_scalar(self, item) except -1:
        """Write `item` if it is exactly a str, an int, a float, a bool or None, and say so."""
        cdef double real
        cdef uint64_t bits
        if type(item) is str:
            self.write_str(item)
        elif type(item) is int:
            self.write_int(item)
        elif type(item) is float:
            real = item
            memcpy(&bits, &real, 8)
            self.write_head(PACKED_FLOAT64, bits, 8)
        elif item is None:
            self.write_head(PACKED_NIL, 0, 0)
        elif type(item) is bool:
            self.write_head(PACKED_TRUE if item is True else PACKED_FALSE, 0, 0)
        else:
            return False
        return True

    cdef int write_plain(self, item) except -1:
        """Write scalars in lists and tuples that the engine made. Both are read as lists."""
        if type(item) is list or type(item) is tuple:
            self.write_array_head(len(item))
            for part in item:
                self.write_plain(part)
        elif not (self.write_scalar(item) or self.write_scalar(plain_scalar(item))):
            raise TypeError(f"msgpack has no form for a {type(item).__name__}")
        return 0

    cdef int write_extension(self, int code, tuple fields) except -1:
        cdef size_t start = self.size, size, head_size
        cdef uint8_t head[LONGEST_EXTENSION_HEAD]
        cdef int step = 0
        if code == EXT_TENSOR:
            self.write_head(PACKED_ARRAY16, len(fields), 2)
        else:
            self.write_array_head(len(fields))
        for field in fields:
            self.write_plain(field)
        size = self.size - start
        # The head depends on the size, so it is written last and then moved to the front.
        while <size_t>1 << step < size:
            step += 1
        if size <= 16 and size == <size_t>1 << step:
            self.write_head(PACKED_FIXEXT1 + step, 0, 0)
        else:
            self.write_size(PACKED_EXT8, 1, size)
        self.write_head(<uint8_t>code, 0, 0)
        head_size = self.size - start - size
        memcpy(head, self.data + start + size, head_size)
        memmove(self.data + start + head_size, self.data + start, size)
        memcpy(self.data + start, head, head_size)
        return 0


cdef object plain_scalar(item):
    """An instance of a subclass of int, str or float as that type. Anything else stays as it is."""
    if isinstance(item, int) and type(item) is not bool:
        return int.__index__(item)
    if isinstance(item, str):
        return PyUnicode_FromObject(item)
    if isinstance(item, float):
        return PyFloat_AS_DOUBLE(item)
    return item
