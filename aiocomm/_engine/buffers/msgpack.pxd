# The first bytes of msgpack's values. Those that follow them are big-endian.

cdef enum:
    PACKED_FIXMAP = 0x80  # plus a count below 16
    PACKED_FIXARRAY = 0x90  # plus a count below 16
    PACKED_FIXSTR = 0xA0  # plus a size below 32
    PACKED_NIL = 0xC0
    PACKED_FALSE = 0xC2
    PACKED_TRUE = 0xC3
    PACKED_FLOAT32 = 0xCA
    PACKED_FLOAT64 = 0xCB
    PACKED_NEGATIVE_FIXINT = 0xE0  # from here on, the byte is the number

# Each of these begins a run of codes, in which the next field is twice as wide as in the last.
cdef enum:
    PACKED_BIN8 = 0xC4
    PACKED_EXT8 = 0xC7
    PACKED_UINT8 = 0xCC
    PACKED_INT8 = 0xD0
    PACKED_FIXEXT1 = 0xD4
    PACKED_STR8 = 0xD9
    PACKED_ARRAY16 = 0xDC
    PACKED_MAP16 = 0xDE

# aiocomm's extensions. Each but the first and the last holds an array of fields, in plain msgpack.
cdef enum:
    EXT_TUPLE = 0  # is empty, and as an array's first item makes a tuple of the rest
    EXT_ARRAY = 1
    EXT_SCALAR = 2
    EXT_BYTES = 3
    EXT_REFERENCE = 4
    EXT_KIND = 5  # is empty, and as an array's first item precedes a kind's name and a state

# A tensor is an EXT_ARRAY whose fields have a 16-bit count, which older peers take for any other.
cdef enum:
    EXT_TENSOR = 256 + EXT_ARRAY

cdef enum:
    DEEPEST_NESTING = 256
