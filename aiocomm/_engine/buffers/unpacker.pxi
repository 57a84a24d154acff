# Reads msgpack that a peer wrote. It allocates no more than a multiple of the bytes that came.

cdef enum:
    KNOWN_KEY_SLOTS = 1024

# Most keys come again and again. One that is kept here needs no allocation and no hashing.
cdef list known_keys = [""] * KNOWN_KEY_SLOTS


@cython.no_gc
cdef class Unpacker:
    cdef object unpack(self, bytes packed):
        if packed is None:
            raise ValueError("no metadata")
        self.position = <const uint8_t*>PyBytes_AS_STRING(packed)
        self.items_left = PyBytes_GET_SIZE(packed)
        self.end = self.position + self.items_left
        value = self.read(0)
        if self.position != self.end:
            raise ValueError("bytes follow the metadata")
        return value

    cdef object extension(self, int code, fields):
        """The value that an extension stands for."""
        raise ValueError(f"unknown extension {code}")

    cdef object instance(self, name, state):
        """The value that a kind's name and a state stand for."""
        raise ValueError("an instance where only plain values can be")

    # Bounds.

    cdef inline const uint8_t* take(self, size_t size) except NULL:
        if size > <size_t>(self.end - self.position):
            raise ValueError("the metadata is cut short")
        self.position += size
        return self.position - size

    cdef inline uint64_t read_field(self, int width) except? 0xC1:
        cdef const uint8_t* start = self.take(width)
        cdef uint64_t field = 0
        cdef int index
        for index in range(width):
            field = field << 8 | start[index]
        return field

    cdef inline int claim_items(self, size_t count, int depth) except -1:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"nested more than {DEEPEST_NESTING} deep")
        if count > self.items_left:
            raise ValueError("the metadata is cut short")
        self.items_left -= count
        return 0

    # Values.

    @cython.final
    cdef object read(self, int depth):
        cdef int code = self.take(1)[0]
        cdef size_t size
        if code < PACKED_FIXMAP or code >= PACKED_NEGATIVE_FIXINT:
            return <int8_t>code
        if code < PACKED_FIXARRAY:
            return self.read_map(code - PACKED_FIXMAP, depth + 1)
        if code < PACKED_FIXSTR:
            return self.read_array(code - PACKED_FIXARRAY, depth + 1)
        if code < PACKED_NIL:
            return self.read_str(code - PACKED_FIXSTR)
        if code == PACKED_FLOAT64:
            return self.read_float(8)
        if code == PACKED_NIL:
            return None
        if code == PACKED_FALSE or code == PACKED_TRUE:
            return code == PACKED_TRUE
        if code >= PACKED_MAP16:
            return self.read_map(self.read_field(2 << (code - PACKED_MAP16)), depth + 1)
        if code >= PACKED_ARRAY16:
            return self.read_array(self.read_field(2 << (code - PACKED_ARRAY16)), depth + 1)
        if code >= PACKED_STR8:
            return self.read_str(self.read_field(1 << (code - PACKED_STR8)))
        if code >= PACKED_FIXEXT1:
            return self.read_extension(1 << (code - PACKED_FIXEXT1))
        if code >= PACKED_INT8:
            return self.read_signed(1 << (code - PACKED_INT8))
        if code >= PACKED_UINT8:
            return self.read_field(1 << (code - PACKED_UINT8))
        if code == PACKED_FLOAT32:
            return self.read_float(4)
        if code >= PACKED_EXT8:
            return self.read_extension(self.read_field(1 << (code - PACKED_EXT8)))
        if code >= PACKED_BIN8:
            size = self.read_field(1 << (code - PACKED_BIN8))
            return PyBytes_FromStringAndSize(<const char*>self.take(size), size)
        raise ValueError("a byte that msgpack never uses")

    cdef inline object read_signed(self, int width):
        cdef int unused_bits = 64 - 8 * width
        return <int64_t>(self.read_field(width) << unused_bits) >> unused_bits

    cdef inline object read_float(self, int width):
        cdef uint64_t bits = self.read_field(width)
        cdef uint32_t single_bits = <uint32_t>bits
        cdef double real
        cdef float single
        if width == 4:
            memcpy(&single, &single_bits, 4)
            return single
        memcpy(&real, &bits, 8)
        return real

    cdef inline object read_str(self, size_t size):
        return PyUnicode_DecodeUTF8(<char*>self.take(size), size, "surrogatepass")

    cdef inline object read_key(self, int depth):
        if self.position == self.end or not PACKED_FIXSTR <= self.position[0] < PACKED_NIL:
            return self.read(depth)
        cdef Py_ssize_t size = self.take(1)[0] - PACKED_FIXSTR, known_size, index
        cdef const uint8_t* characters = self.take(size)
        cdef size_t slot = size
        for index in range(size):
            slot = 31 * slot + characters[index]
        slot %= KNOWN_KEY_SLOTS
        key = <object>PyList_GET_ITEM(known_keys, slot)
        cdef const char* known = ascii_of(key, &known_size)
        if known == NULL or known_size != size or memcmp(known, characters, size):
            key = known_keys[slot] = PyUnicode_DecodeUTF8(<char*>characters, size, "surrogatepass")
        return key

    @cython.final
    cdef object read_array(self, size_t count, int depth):
        cdef size_t index
        cdef bint is_marked = (
            count > 0 and self.end - self.position >= 3 and self.position[0] == PACKED_EXT8
            and self.position[1] == 0
        )
        cdef bint is_tuple = is_marked and self.position[2] == EXT_TUPLE
        self.claim_items(count, depth)
        if is_marked and self.position[2] == EXT_KIND and count == 3 and not self.is_in_extension:
            self.position += 3
            name = self.read_key(depth)
            return self.instance(name, self.read(depth))
        if is_tuple:
            self.position += 3
            count -= 1
        items = PyTuple_New(count) if is_tuple else <object>PyList_New(count)
        for index in range(count):
            fill_new_sequence(items, index, self.read(depth))
        return items

    @cython.final
    cdef object read_map(self, size_t count, int depth):
        cdef dict mapping = {}
        cdef size_t _index
        self.claim_items(2 * count, depth)
        for _index in range(count):
            key = self.read_key(depth)
            mapping[key] = self.read(depth)
        return mapping

    @cython.final
    cdef object read_extension(self, size_t size):
        cdef const uint8_t* outer_end = self.end
        cdef const uint8_t* start = self.take(1 + size)
        if self.is_in_extension:
            raise ValueError("an extension inside another")
        self.is_in_extension = True
        self.position, self.end = start + 1, start + 1 + size
        fields = self.read(0)
        if self.position != self.end:
            raise ValueError("bytes follow an extension's fields")
        self.is_in_extension = False
        self.end = outer_end
        cdef bint is_tensor = start[0] == EXT_ARRAY and start[1] == PACKED_ARRAY16
        return self.extension(<int>EXT_TENSOR if is_tensor else <int>start[0], fields)
