# Turns data into a payload, which is metadata followed by a body. The bytes of arrays are only
# ever in the body, and are sent from where they lie.

cdef enum:
    LONG_BYTES = 16 * KiB

# It follows a matrix's metadata. No shape ends in these bytes, as 64-bit sides or as msgpack.
MATRIX_MARK = b"\xc1" * 9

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

    cdef inline size_t add(self, aio_span* span, owner) except? 0:
        """Append a piece to the body, aligned, and return its offset there."""
        return self.add_at(round_up(self.body_size, ALIGNMENT), span, owner)

    cdef size_t add_at(self, size_t offset, aio_span* span, owner) except? 0:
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
        span.start = offset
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

    cdef int prepare_for_several_sends(self) except -1:
        """Rule out what one send would change in it: passing references, and padding."""
        self.uncopied = None
        return 0 if self.meta_size or self.body_size else self.seal(b"\0")


cdef Payload payload_like(Payload original, Block body):
    """`original`, with a copy of its body."""
    cdef Payload payload = Payload.__new__(Payload)
    cdef aio_span span
    aio_span_flat(&span, body.data, body.size)
    payload.layout = original.layout
    payload.add(&span, body)
    payload.seal(original.spans.base[:original.meta_size])
    return payload


@cython.final
@cython.no_gc
cdef class Encoder(Packer):
    """Writes a structure's metadata in one pass. Arrays and long bytes go to the payload's body."""

    cdef inline int write(self, item, int depth) except -1:
        if self.write_scalar(item):
            return 0
        return self.write_or_pickle(item, depth) if self.pickles else self.write_other(item, depth)

    cdef int write_or_pickle(self, item, int depth) except -1:
        cdef size_t start = self.size
        try:
            return self.write_other(item, depth)
        except TypeError:
            if not self.pickles:
                raise  # some part of it could not be pickled either
        self.size, self.steps, self.pickles = start, None, False
        self.write_instance(PICKLED, item, deeper(depth))
        self.pickles = True
        return 0

    cdef int write_other(self, item, int depth) except -1:
        if type(item) is dict and has_plain_keys(<dict>item):
            return self.write_dict(<dict>item, deeper(depth))
        if type(item) is list:
            return self.write_list(<list>item, deeper(depth))
        if type(item) is tuple:
            return self.write_tuple(<tuple>item, deeper(depth))
        if type(item) is Reference:
            return self.write_reference(item)
        kind = kind_of(item)
        if kind is not None:
            return self.write_instance(kind, item, deeper(depth))
        if self.write_buffer(item):
            return 0
        if isinstance(item, tuple):
            if type(item) is Joined:
                return self.write_joined(item.pieces)
            if type(item) is Encoded:
                return self.write_state(item.kind, item.state, deeper(depth))
            return self.write_tuple(tuple(item), deeper(depth))
        if type(item) is dict:
            return self.write_dict(with_plain_keys(item, deeper(depth)), deeper(depth))
        if isinstance(item, (list, dict, collections.abc.Mapping)):
            check_is_plain_container(item)
            if isinstance(item, list):
                return self.write_list(list(item), deeper(depth))
            return self.write_dict(with_plain_keys(item, deeper(depth)), deeper(depth))
        for base in set, frozenset, complex:
            if isinstance(item, base):
                return self.write_instance(find_kind(base), item, deeper(depth))
        if self.write_scalar(plain_scalar(item)):
            return 0
        raise unsendable(item)

    cdef int write_instance(self, kind, item, int depth) except -1:
        cdef tuple fields = kind.fields
        if fields is not None:
            return self.write_fields(kind, fields, item, deeper(depth))
        state = kind.encode(item)
        if kind.cls is set or kind.cls is frozenset:
            state = [plain_key(member, depth) for member in state]
        return self.write_state(kind, state, depth)

    cdef inline int write_kind(self, kind) except -1:
        self.write_array_head(3)
        self.write_head(PACKED_EXT8, EXT_KIND, 2)  # a size of 0, and then the code
        return self.write_str(kind.name)

    cdef int write_fields(self, kind, tuple fields, item, int depth) except -1:
        field = None
        self.write_kind(kind)
        self.write_map_head(len(fields))
        try:
            for field in fields:
                self.write_str(field)
                self.write(getattr(item, field), depth)
        except TypeError:
            self.note_step(field)
            self.note_step(kind)
            raise
        return 0

    cdef int write_state(self, kind, state, int depth) except -1:
        self.write_kind(kind)
        try:
            return self.write(state, depth)
        except TypeError:
            self.note_step(kind)
            raise

    cdef int write_long_int(self, number) except -1:
        return self.write_instance(find_kind(int), number, 0)

    cdef int write_list(self, list items, int depth) except -1:
        cdef Py_ssize_t count = len(items), written = 0
        self.write_array_head(count)
        try:
            for item in items:
                self.write(item, depth)
                written += 1
        except TypeError:
            self.note_step(written)
            raise
        return check_all_written(count - written)

    cdef int write_tuple(self, tuple items, int depth) except -1:
        cdef Py_ssize_t written = 0
        self.write_tuple_head(len(items))
        try:
            for item in items:
                self.write(item, depth)
                written += 1
        except TypeError:
            self.note_step(written)
            raise
        return 0

    cdef int write_dict(self, dict mapping, int depth) except -1:
        cdef Py_ssize_t unwritten = len(mapping)
        key = None
        self.write_map_head(unwritten)
        try:
            for key, item in mapping.items():
                self.write(key, depth)
                self.write(item, depth)
                unwritten -= 1
        except TypeError:
            self.note_step(key)
            raise
        return check_all_written(unwritten)

    cdef int note_step(self, step) except -1:
        """Something could not be written, and `step` leads towards it."""
        self.steps = [step, *(self.steps or ())]
        return 0

    cdef int write_joined(self, pieces) except -1:
        cdef Payload payload = self.payload
        cdef aio_span span
        cdef Layout layout
        cdef size_t start = round_up(payload.body_size, ALIGNMENT), end = start
        for piece in pieces:
            owner = acquire(memoryview(piece), &span, &layout, False)
            end = payload.add_at(end, &span, owner) + span.nbytes
        return self.write_extension(EXT_ARRAY, (PLAIN_DESCRIPTIONS[0], (end - start,), start))

    cdef int write_reference(self, reference) except -1:
        cdef Payload payload = self.payload
        array, block = reference.array, reference.block
        payload.has_references = True
        if block is None or not payload.may_attach:
            return self.write(as_tensor(array) if reference.is_tensor else array, 0)
        if payload.attachments is None:
            payload.attachments = []
        payload.attachments.append(block)
        is_writable = array.flags.writeable
        offset = <size_t>cnp.PyArray_DATA(<cnp.ndarray?>array) - (<MapPart?>block).address
        return self.write_extension(EXT_REFERENCE, (
            describe_dtype(array.dtype), array.shape, array.strides, len(payload.attachments) - 1,
            offset, WRITABLE_TENSOR if reference.is_tensor and is_writable else is_writable,
        ))

    cdef bint write_buffer(self, item) except -1:
        """Write `item` if it is an array or holds bytes, and say so."""
        cdef aio_span span
        cdef Layout layout
        cdef int code = EXT_ARRAY
        owner = acquire(item, &span, &layout, False)
        if owner is None:
            return False
        if layout.format != FORMAT_BYTES:
            if owner is not item:
                if isinstance(item, numpy_scalar):
                    code = EXT_SCALAR
                elif is_torch_tensor(item):
                    code = EXT_TENSOR
            self.write_extension(
                code, (description_of(owner, &layout), owner.shape, self.payload.add(&span, owner))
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


cdef inline bint needs_no_meta(owner, Layout* layout) noexcept:
    if layout.format == FORMAT_BYTES:
        return True
    return layout.format >= FORMAT_PLAIN and cnp.PyArray_NDIM(<cnp.ndarray>owner) == 1


cdef Payload encode_structure(data, int codec, bint may_attach):
    cdef Payload payload = Payload.__new__(Payload)
    cdef Encoder encoder = take_encoder()
    payload.may_attach = may_attach
    payload.layout.format = FORMAT_STRUCTURE
    encoder.payload, encoder.pickles = payload, codec & PICKLES
    try:
        encoder.write(data, 0)
    except TypeError as error:
        if encoder.steps:
            locate(error, encoder.steps)
        raise
    payload.seal(finish_encoding(encoder))
    if payload.attachments is not None:
        payload.layout.flags = FLAG_ATTACHED
    elif payload.has_references and not may_attach:
        payload.uncopied = encode_structure(data, codec, True)
    return payload


cdef Payload encode(data, owner, aio_span* span, Layout* layout, int codec, bint may_attach=False):
    """The payload of `data`, for which `acquire_to_send` gave the other arguments."""
    if owner is None:
        return encode_structure(data, codec, may_attach)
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
        if data is not owner and type(data) is np.matrix:
            meta += MATRIX_MARK
    payload.seal(meta)
    return payload
