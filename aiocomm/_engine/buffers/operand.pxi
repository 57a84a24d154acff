# The bytes that a collective or a remote-memory operation reads or writes, whatever their layout.

cdef enum:
    BOUNCE_BYTES = 16 * KiB


cdef void swap_bytes(char* data, size_t length, size_t unit) noexcept:
    cdef size_t index
    cdef char* end = data + length
    while data < end:
        for index in range(unit // 2):
            data[index], data[unit - 1 - index] = data[unit - 1 - index], data[index]
        data += unit


cdef size_t swap_unit(dtype) except 0:
    return {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Operand:
    """`nbytes` bytes: perhaps a flat head, then a window on a body of one or more spans."""

    def __init__(self, buffer, bint writable=True):
        self.owner = acquire(buffer, &self.span, &self.layout, writable)
        if self.owner is None:
            raise TypeError(f"out must be an array or a bytearray, not a {type(buffer).__name__}")
        self.body = aio_cursor(&self.span, 1, 0)
        self.nbytes = self.span.nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef char* data = self.flat(0, self.nbytes)
        if data == NULL:
            raise BufferError("the operand is not in one piece")
        PyBuffer_FillInfo(view, self, data, self.nbytes, False, flags)

    @property
    def is_flat(self):
        """Whether it can be used as a buffer."""
        return self.flat(0, self.nbytes) != NULL

    cpdef Operand part(self, size_t start, size_t nbytes):
        """Up to `nbytes` from `start` on; fewer, or none, past the end."""
        cdef Operand part = Operand.__new__(Operand)
        start = min(start, self.nbytes)
        cdef size_t skipped = min(start, self.head_size)
        part.owner, part.head_owner = self.owner, self.head_owner
        part.nbytes = min(nbytes, self.nbytes - start)
        part.head = self.head + skipped
        part.head_size = min(self.head_size - skipped, part.nbytes)
        part.span = self.span
        part.body = self.body
        if self.body.spans == &self.span:
            part.body.spans = &part.span
        part.body.offset += start - skipped
        part.layout = self.layout
        part.swap = self.swap
        return part

    cdef void prepend(self, bytes head) noexcept:
        """Put `head` before the body. The operand must have no head yet."""
        self.head_owner = head
        self.head = PyBytes_AS_STRING(head)
        self.head_size = PyBytes_GET_SIZE(head)
        self.nbytes += self.head_size

    cdef int swap_in_place(self, size_t unit) except -1:
        """Reverse the order of the bytes in each `unit` of them."""
        cdef Operand swapped = self.part(0, self.nbytes)
        swapped.swap = unit
        self.copy_range(swapped, 0, self.nbytes, 0)
        return 0

    cdef inline size_t clip(self, size_t offset, size_t length) noexcept:
        return min(length, self.nbytes - offset) if offset < self.nbytes else 0

    cdef inline char* flat(self, size_t offset, size_t length) noexcept:
        """Where these bytes lie, ready for use, or NULL."""
        cdef const char* data = NULL
        if self.swap:
            return NULL
        if offset < self.head_size:
            return self.head + offset if offset + length <= self.head_size else NULL
        if aio_adjacent(&self.body, self.body.offset + offset - self.head_size, &data) < length:
            return NULL
        return <char*>data

    cdef void read(self, size_t offset, char* to, size_t length) noexcept:
        cdef aio_cursor cursor = self.body
        cdef size_t in_head = min(length, self.head_size - offset) if offset < self.head_size else 0
        if in_head:
            memcpy(to, self.head + offset, in_head)
        cursor.offset += offset + in_head - self.head_size
        aio_gather(&cursor, to + in_head, length - in_head)
        if self.swap:
            swap_bytes(to, length, self.swap)

    cdef void write(self, size_t offset, const char* source, size_t length, size_t total) noexcept:
        cdef char bounce[BOUNCE_BYTES]
        cdef size_t part = min(length, self.head_size - offset) if offset < self.head_size else 0
        cdef size_t done = part
        if part:
            memcpy(self.head + offset, source, part)
        offset += self.body.offset - self.head_size
        if not self.swap and done < length:
            aio_span_write(&self.span, offset + done, source + done, length - done, total)
        while self.swap and done < length:
            part = min(length - done, <size_t>BOUNCE_BYTES)
            memcpy(bounce, source + done, part)
            swap_bytes(bounce, part, self.swap)
            aio_span_write(&self.span, offset + done, bounce, part, 0)
            done += part

    cdef void copy_range(self, Operand source, size_t offset, size_t length, size_t total) noexcept:
        cdef char bounce[BOUNCE_BYTES]
        cdef size_t part, end = offset + length
        cdef char* data
        while offset < end:
            data = source.flat(offset, end - offset)
            if data != NULL:
                if data != self.flat(offset, end - offset):
                    self.write(offset, data, end - offset, total)
                return
            part = min(end - offset, <size_t>BOUNCE_BYTES)
            source.read(offset, bounce, part)
            self.write(offset, bounce, part, total)
            offset += part

    def copy_from(self, Operand source not None):
        if source.nbytes != self.nbytes:
            raise ValueError(f"cannot fill {self.nbytes} bytes with {source.nbytes}")
        self.copy_range(source, 0, self.nbytes, 0)

    cpdef int check_unmoved(self) except -1:
        """Call it once everything has been written."""
        return check_unmoved(self.owner)

    def tobytes(self):
        data = PyBytes_FromStringAndSize(NULL, self.nbytes)
        self.read(0, PyBytes_AS_STRING(data), self.nbytes)
        return data

    cdef bint is_same_memory(self, Operand other) noexcept:
        """Whether each byte of the body is at the same address in both. False if unsure."""
        cdef size_t size = self.nbytes - self.head_size
        cdef char* data = self.flat(self.head_size, size)
        return (
            self.nbytes == other.nbytes and self.head_size == other.head_size
            and data != NULL and data == other.flat(self.head_size, size)
        )

    cdef bint may_overlap(self, Operand written) noexcept:
        """False only if the two share no byte."""
        cdef size_t index, low, high, their_low, their_high
        written.bounds(0, &their_low, &their_high)
        for index in range(self.body.count):
            self.bounds(index, &low, &high)
            if max(low, their_low) < min(high, their_high):
                return True
        return False

    cdef void bounds(self, size_t index, size_t* low, size_t* high) noexcept:
        cdef const aio_span* span = self.body.spans + index
        cdef size_t size = self.nbytes - self.head_size
        if self.body.count == 1 and not span.ndim:
            low[0] = <size_t>span.base + self.body.offset
            high[0] = low[0] + size
        else:
            aio_span_bounds(span, low, high)


cdef Operand numbers_in(cnp.ndarray array):
    """An operand that reads and writes `array`'s elements in this machine's byte order."""
    cdef Operand operand = Operand.__new__(Operand)
    operand.owner = acquire_array(array, &operand.span, &operand.layout)
    operand.body = aio_cursor(&operand.span, 1, 0)
    operand.nbytes = operand.span.nbytes
    if operand.layout.flags & FLAG_SWAPPED:
        operand.swap = swap_unit(array.dtype)
    return operand


cdef Operand operand_for(data, bint writable):
    """The bytes of an array or a bytes-like, or None if `data` is neither."""
    cdef Operand operand = Operand.__new__(Operand)
    operand.owner = acquire(data, &operand.span, &operand.layout, writable)
    if operand.owner is None:
        return None
    operand.body = aio_cursor(&operand.span, 1, 0)
    operand.nbytes = operand.span.nbytes
    return operand


cdef Operand operand_at(owner, char* data, size_t nbytes):
    """`owner` keeps the memory alive."""
    cdef Operand operand = Operand.__new__(Operand)
    operand.owner = owner
    aio_span_flat(&operand.span, data, nbytes)
    operand.body = aio_cursor(&operand.span, 1, 0)
    operand.nbytes = nbytes
    return operand


cdef Operand operand_of_payload(Payload payload):
    """The metadata and the body of `payload`, as one run of bytes."""
    cdef Operand operand = Operand.__new__(Operand)
    operand.owner = payload
    operand.layout = payload.layout
    operand.nbytes = payload.meta_size + payload.body_size
    if payload.layout.format == FORMAT_STRUCTURE:
        operand.body = aio_cursor(payload.spans, payload.count, 0)
    else:
        operand.head = payload.spans[0].base
        operand.head_size = payload.meta_size
        operand.span = payload.spans[1]
        operand.span.start = 0
        operand.body = aio_cursor(&operand.span, 1, 0)
    return operand
