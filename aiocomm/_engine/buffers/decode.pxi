# Turns a payload back into data. A peer wrote it, so every size and offset is checked.

cdef enum:
    MAX_DIMENSIONS = 64  # NumPy's own limit

cdef dict PLAIN_DTYPE_BY_DESCRIPTION = dict(zip(PLAIN_DESCRIPTIONS, PLAIN_DTYPES))


@cython.final
@cython.no_gc
cdef class Decoder(Unpacker):
    """Reads a structure, whose arrays and long bytes lie in `body` or in `attachments`."""

    cdef object extension(self, int code, fields):
        if code == EXT_ARRAY or code == EXT_SCALAR or code == EXT_TENSOR:
            description, shape, offset = fields
            array = view_of(self.body, dtype_described_by(description), shape, offset)
            if code == EXT_TENSOR and self.codec & GIVES_TENSORS:
                return as_tensor(array)
            return array[()] if code == EXT_SCALAR else array
        if code == EXT_BYTES:
            offset, size = fields
            if not self.bytes_end <= offset <= offset + size <= self.body.size:
                raise ValueError("bytes overlap, or lie outside the message")
            self.bytes_end = offset + size
            return PyBytes_FromStringAndSize(self.body.data + <size_t>offset, size)
        if code == EXT_REFERENCE:
            array = view_of_attachment(self.attachments, fields)
            is_tensor = self.codec & GIVES_TENSORS and fields[-1] == WRITABLE_TENSOR
            return as_tensor(array) if is_tensor else array
        return Unpacker.extension(self, code, fields)

    cdef object instance(self, name, state):
        kind = kind_of_name.get(name) if type(name) is str else None
        if kind is None:
            kind = self.rare_kind(name)
        fields = kind.fields
        try:
            return kind.decode(state) if fields is None else with_fields(kind, fields, state)
        except NotSupportedError:
            raise
        except (OSError, MemoryError) as error:
            # The state is to blame, as when Arrow cannot read it, so trying again would not help.
            raise ValueError(f"{type(error).__name__}: {error}") from error

    cdef object rare_kind(self, name):
        if type(name) is not str or name != PICKLED.name:
            return kind_named(name)
        if not (self.codec & PICKLES and self.codec & TRUSTS_PEER):
            raise refusal_to_unpickle(self.codec & PICKLES)
        return PICKLED


cdef object with_fields(kind, tuple fields, state):
    if type(state) is not dict or len(<dict>state) != len(fields):
        return kind.decode(state)
    cls = kind.cls
    instance = cls.__new__(cls)
    for field in fields:
        if field not in <dict>state:
            return kind.decode(state)
        PyObject_GenericSetAttr(instance, field, (<dict>state)[field])  # even if it is frozen
    return instance


cdef inline object dtype_described_by(description):
    dtype = PLAIN_DTYPE_BY_DESCRIPTION.get(description) if type(description) is str else None
    return build_dtype(description) if dtype is None else dtype


cdef object view_of(Block body, dtype, shape, offset):
    # Checked here because NumPy takes an empty buffer for no buffer, and -1 for "the rest".
    if len(shape) > MAX_DIMENSIONS or any([type(side) is not int or side < 0 for side in shape]):
        raise ValueError("an impossible shape")
    if not 0 <= offset <= body.size - math.prod(shape) * dtype.itemsize:
        raise ValueError("an array lies outside the message")
    return np.ndarray(shape, dtype, body, offset)


cdef object view_of_attachment(dict attachments, fields):
    description, shape, strides, position, offset, writable = fields
    block = attachments[position]
    if isinstance(block, OSError):
        raise block
    dtype = dtype_described_by(description)
    if len(shape) > MAX_DIMENSIONS or len(strides) != len(shape) or min(shape, default=1) < 1:
        raise ValueError("an impossible shape")
    reaches = [(side - 1) * stride for side, stride in zip(shape, strides)]
    low = offset + sum([reach for reach in reaches if reach < 0])
    high = offset + sum([reach for reach in reaches if reach > 0]) + dtype.itemsize
    if low < 0 or high > block.size:
        raise ValueError("an array lies outside its shared memory")
    array = np.ndarray(shape, dtype, block, offset, strides)
    array.flags.writeable = bool(writable)
    return array


cdef object decode(uint16_t format, uint8_t flags, bytes meta, Block body, int codec,
                   dict attachments=None):
    """The data of a message that is not plain bytes."""
    cdef Decoder decoder
    cdef cnp.dtype dtype
    cdef cnp.npy_intp count
    if format == FORMAT_STRUCTURE:
        decoder = Decoder.__new__(Decoder)
        decoder.body, decoder.codec = body, codec
        decoder.attachments = attachments
        return decoder.unpack(meta)
    cdef bint is_matrix = meta is not None and meta.endswith(MATRIX_MARK)
    if is_matrix:
        meta = meta[:-len(MATRIX_MARK)]
    if format == FORMAT_DESCRIBED:
        description, shape = (<Unpacker>Unpacker.__new__(Unpacker)).unpack(meta)
        array = view_of(body, build_dtype(description), shape, 0)
    else:
        dtype = <cnp.dtype>PLAIN_DTYPES[format - FORMAT_PLAIN]
        if flags & FLAG_SWAPPED:
            dtype = dtype.newbyteorder()
        count = body.size // dtype.itemsize
        array = array_on(body, dtype, 1, &count)
        if flags & FLAG_SHAPED:
            array = array.reshape(memoryview(meta or b"").cast("q").tolist())
    if flags & FLAG_TENSOR and codec & GIVES_TENSORS:
        return as_tensor(array)
    if is_matrix:
        return array.view(np.matrix)
    return array[()] if flags & FLAG_SCALAR else array
