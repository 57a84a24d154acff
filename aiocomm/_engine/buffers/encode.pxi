# Turns data into a payload, which is metadata followed by a body. The bytes of arrays are only
# ever in the body, and are sent from where they lie.

MAX_DEPTH = DEEPEST_NESTING

cdef enum:
    LONG_BYTES = 16 * KiB

PLAIN_DESCRIPTIONS = tuple(map(describe_dtype, PLAIN_DTYPES))
cdef Encoder spare_encoder = None


@cython.final
cdef class Payload:
    def __cinit__(self):
        self.spans = self.first_spans
        self.count = 1
        self.capacity = 2
        self.owners = []

    def __dealloc__(self):
        if self.spans != self.first_spans:
            free(self.spans)

    cdef size_t add(self, aio_span* span, owner) except? 0:
        """Append a piece to the body, and return its offset there."""
        cdef aio_span* grown
        if self.count == self.capacity:
            grown = <aio_span*>malloc(2 * self.capacity * sizeof(aio_span))
            if grown == NULL:
                raise MemoryError()
            memcpy(grown, self.spans, self.count * sizeof(aio_span))
            if self.spans != self.first_spans:
                free(self.spans)
            self.spans = grown
            self.capacity *= 2
        span.start = round_up(self.body_size, ALIGNMENT)
        self.body_size = span.start + span.nbytes
        self.spans[self.count] = span[0]
        self.count += 1
        self.owners.append(owner)
        return span.start

    cdef int seal(self, bytes meta) except -1:
        cdef size_t index
        self.meta_size = len(meta)
        aio_span_flat(self.spans, PyBytes_AS_STRING(meta), self.meta_size)
        self.owners.append(meta)
        for index in range(1, self.count):
            self.spans[index].start += self.meta_size
        return 0

    cdef inline void forget_attachments(self) noexcept:
        self.attachments = None


@cython.final
@cython.no_gc
cdef class Encoder(Packer):
    """Writes a structure's metadata in one pass. Arrays and long bytes go to the payload's body."""

    cdef inline int write(self, item, int depth) except -1:
        return 0 if self.write_scalar(item) else self.write_other(item, depth)

    cdef int write_other(self, item, int depth) except -1:
        if type(item) is dict and has_plain_keys(<dict>item):
            return self.write_dict(<dict>item, deeper(depth))
        if type(item) is list:
            return self.write_list(<list>item, deeper(depth))
        if type(item) is tuple:
            return self.write_tuple(<tuple>item, deeper(depth))
        if type(item) is Reference:
            return self.write_reference(item)
        if self.write_buffer(item):
            return 0
        if isinstance(item, list):
            return self.write_list(list(item), deeper(depth))
        if isinstance(item, tuple):
            return self.write_tuple(tuple(item), deeper(depth))
        if isinstance(item, (dict, collections.abc.Mapping)):
            return self.write_dict(with_plain_keys(item, deeper(depth)), deeper(depth))
        if self.write_scalar(plain_scalar(item)):
            return 0
        raise TypeError(
            f"cannot send a {type(item).__name__}: send bytes, arrays, None, bool, int, float or "
            "str, or lists, tuples and mappings of these"
        )

    cdef int write_list(self, list items, int depth) except -1:
        cdef Py_ssize_t unwritten = len(items)
        self.write_array_head(unwritten)
        for item in items:
            self.write(item, depth)
            unwritten -= 1
        return check_all_written(unwritten)

    cdef int write_tuple(self, tuple items, int depth) except -1:
        self.write_tuple_head(len(items))
        for item in items:
            self.write(item, depth)
        return 0

    cdef int write_dict(self, dict mapping, int depth) except -1:
        cdef Py_ssize_t unwritten = len(mapping)
        self.write_map_head(unwritten)
        for key, item in mapping.items():
            self.write(key, depth)
            self.write(item, depth)
            unwritten -= 1
        return check_all_written(unwritten)

    cdef int write_reference(self, reference) except -1:
        cdef Payload payload = self.payload
        array, block = reference.array, reference.block
        payload.has_references = True
        if block is None or not payload.may_attach:
            return self.write(array, 0)
        if payload.attachments is None:
            payload.attachments = []
        payload.attachments.append(block)
        offset = <size_t>cnp.PyArray_DATA(<cnp.ndarray?>array) - (<MapPart?>block).address
        return self.write_extension(EXT_REFERENCE, (
            describe_dtype(array.dtype), array.shape, array.strides, len(payload.attachments) - 1,
            offset, array.flags.writeable,
        ))

    cdef bint write_buffer(self, item) except -1:
        """Write `item` if it is an array or holds bytes, and say so."""
        cdef aio_span span
        cdef Layout layout
        owner = acquire(item, &span, &layout, False)
        if owner is None:
            return False
        if layout.format != FORMAT_BYTES:
            self.write_extension(
                EXT_SCALAR if isinstance(item, numpy_scalar) else EXT_ARRAY,
                (description_of(owner, &layout), owner.shape, self.payload.add(&span, owner)),
            )
        elif span.nbytes < LONG_BYTES:
            self.write_bytes(&span)
        else:
            self.write_extension(EXT_BYTES, (self.payload.add(&span, owner), span.nbytes))
        return True


cdef inline Encoder take_encoder():
    global spare_encoder
    # Taken out while in use, so that another thread or a finalizer makes its own.
    cdef Encoder encoder = spare_encoder
    spare_encoder = None
    return Encoder.__new__(Encoder) if encoder is None else encoder


cdef inline bytes finish_encoding(Encoder encoder):
    global spare_encoder
    cdef bytes meta = encoder.take_packed()
    encoder.payload = None
    if encoder.capacity <= MiB:
        spare_encoder = encoder
    return meta


cdef inline int deeper(int depth) except -1:
    if depth >= DEEPEST_NESTING:
        raise LimitError(
            f"the data is nested more than {MAX_DEPTH} deep, the limit, or contains itself"
        )
    return depth + 1


cdef inline int check_all_written(Py_ssize_t unwritten) except -1:
    # The count went out first, and another thread or an item's own methods can run meanwhile.
    if unwritten:
        raise RuntimeError("a list or dict changed size while it was being sent")
    return 0


cdef inline object description_of(array, Layout* layout):
    if layout.format >= FORMAT_PLAIN and not layout.flags & FLAG_SWAPPED:
        return PLAIN_DESCRIPTIONS[layout.format - FORMAT_PLAIN]
    return describe_dtype(array.dtype)


cdef inline bint has_plain_keys(dict mapping) except -1:
    """Whether its keys arrive as they are, so that they stay hashable and distinct."""
    for key in mapping:
        if type(key) is not str and type(key) is not int:
            return False
    return True


cdef dict with_plain_keys(mapping, int depth):
    cdef dict plain = {}
    for key, item in mapping.items():
        key = plain_key(key, depth)
        if key in plain:
            raise TypeError(f"cannot send a {type(mapping).__name__} that repeats a key")
        plain[key] = item
    return plain


cdef object plain_key(key, int depth):
    """`key` as it will arrive."""
    if type(key) is str or type(key) is bytes or key is None:
        return key
    if isinstance(key, tuple):
        return tuple([plain_key(part, deeper(depth)) for part in key])
    if isinstance(key, numpy_scalar):
        if not isinstance(key, np.void):
            return key
    elif isinstance(key, bytes):
        return bytes(memoryview(key))
    elif isinstance(key, (int, float, str)):
        return plain_scalar(key)
    raise TypeError(f"cannot send a mapping with a {type(key).__name__} as a key")


cdef inline bint needs_no_meta(owner, Layout* layout) noexcept:
    if layout.format == FORMAT_BYTES:
        return True
    return layout.format >= FORMAT_PLAIN and cnp.PyArray_NDIM(<cnp.ndarray>owner) == 1


cdef Payload encode_structure(data, bint may_attach):
    cdef Payload payload = Payload.__new__(Payload)
    cdef Encoder encoder = take_encoder()
    payload.may_attach = may_attach
    payload.layout.format = FORMAT_STRUCTURE
    encoder.payload = payload
    encoder.write(data, 0)
    payload.seal(finish_encoding(encoder))
    if payload.attachments is not None:
        payload.layout.flags = FLAG_ATTACHED
    elif payload.has_references and not may_attach:
        payload.uncopied = encode_structure(data, True)
    return payload


cdef Payload encode(data, owner, aio_span* span, Layout* layout, bint may_attach=False):
    """The payload of `data`, for which `acquire` gave the other arguments."""
    if owner is None:
        return encode_structure(data, may_attach)
    cdef Payload payload = Payload.__new__(Payload)
    cdef bytes meta = b""
    cdef Encoder encoder
    payload.layout = layout[0]
    payload.add(span, owner)
    if not needs_no_meta(owner, layout):
        payload.layout.flags |= FLAG_SHAPED
        if data is not owner and isinstance(data, numpy_scalar):
            payload.layout.flags |= FLAG_SCALAR
        if layout.format == FORMAT_DESCRIBED:
            encoder = take_encoder()
            encoder.write_plain((describe_dtype(owner.dtype), owner.shape))
            meta = finish_encoding(encoder)
            if len(meta) > MAX_ARRAY_META:
                raise LimitError("the description of this array's dtype passes the limit of 1 MiB")
        else:
            meta = (<char*>cnp.PyArray_DIMS(owner))[:8 * cnp.PyArray_NDIM(owner)]
    payload.seal(meta)
    return payload
