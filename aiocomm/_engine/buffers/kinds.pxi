# Which data is sent as an instance of a kind, which aiocomm/datatypes explains.

MAX_DEPTH = DEEPEST_NESTING

cdef enum:
    STRING_DTYPE = 2056  # NumPy's number for its StringDType

cdef dict kind_of_class = KIND_OF_CLASS
kind_of_name = KIND_OF_NAME


cdef int codec_of(options) except -1:
    return (
        (PICKLES if options.pickle else 0)
        | (TRUSTS_PEER if options.token is not None or options.tls is not None else 0)
        | (GIVES_TENSORS if options.tensors == "torch" else 0)
    )


cdef inline object kind_of(data):
    """None for what the engine has a form of its own for, or nobody has."""
    if cnp.PyArray_CheckExact(data):
        if cnp.PyArray_TYPE(<cnp.ndarray>data) != STRING_DTYPE:
            return None
        return find_kind(type(data.dtype))
    if is_builtin_value(data):
        return None
    kind = kind_of_class.get(type(data))
    if kind is None and not isinstance(data, (numpy_scalar, bytearray, memoryview)):
        return find_kind(type(data))
    return kind


cdef inline object acquire_to_send(data, aio_span* span, Layout* layout, int codec):
    """Like `acquire`, but None for data that is more than its bytes."""
    if cnp.PyArray_CheckExact(data) and cnp.PyArray_TYPE(<cnp.ndarray>data) < cnp.NPY_OBJECT:
        return acquire_array(<cnp.ndarray>data, span, layout)
    if is_builtin_value(data):
        return acquire(data, span, layout, False) if type(data) is bytes else None
    return acquire_anything_to_send(data, span, layout, codec)


cdef object acquire_anything_to_send(data, aio_span* span, Layout* layout, int codec):
    # A matrix by itself goes as an array with a mark, so that it can be received into a buffer.
    if kind_of(data) is not None and type(data) is not np.matrix:
        return None
    try:
        owner = acquire(data, span, layout, False)
    except TypeError:
        if codec & PICKLES:
            return None
        raise
    if owner is not None and owner is not data and layout.format != FORMAT_BYTES:
        if is_torch_tensor(data):
            layout.flags |= FLAG_TENSOR
    return owner


cdef inline int deeper(int depth) except -1:
    if depth >= DEEPEST_NESTING:
        raise LimitError(
            f"the data is nested more than {MAX_DEPTH} deep, the limit, or contains itself"
        )
    return depth + 1


cdef object plain_key(key, int depth):
    """`key` as it will arrive."""
    if type(key) is str or type(key) is bytes or key is None:
        return key
    if isinstance(key, (frozenset, complex)) or kind_of(key) is not None:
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
    raise TypeError(
        f"cannot send a {type(key).__name__} as a key or in a set, unless its class is registered"
    )
