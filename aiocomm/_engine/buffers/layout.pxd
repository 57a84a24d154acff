cdef enum:
    FORMAT_BYTES = 0
    FORMAT_STRUCTURE = 1
    FORMAT_DESCRIBED = 2  # an array whose dtype is spelt out in its metadata
    FORMAT_PLAIN = 3  # plus an index into PLAIN_DTYPES

# A layout's flags share a byte with those in messages/wire.pxd.
cdef enum:
    FLAG_SHAPED = 1
    FLAG_SCALAR = 2
    FLAG_SWAPPED = 4
    FLAG_ATTACHED = 64
    FLAG_TENSOR = 128  # it was torch's

cdef struct Layout:
    # What the bytes are, as far as matching a message to a buffer needs to know.
    uint16_t format
    uint8_t flags
    uint64_t fingerprint

cdef tuple PLAIN_DTYPES
cdef uint16_t format_by_type_number[32]

cdef bint is_raw(uint16_t format) noexcept
cdef str describe_format(uint16_t format)
