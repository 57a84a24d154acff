# The arguments of a reduction, and applying its kernel to operands of any layout.


def fold(Reduction reduction not None, Operand target not None, list sources, int divisor=1):
    """Reduce `sources`, in order, into `target`, which may be one of them."""
    cdef Operand source
    cdef Py_ssize_t index
    cdef size_t length = target.nbytes
    if length == 0:
        return
    cdef list blocks = [new_block(len(sources) * sizeof(void*))]
    cdef const void** inputs = <const void**>(<Block>blocks[0]).data
    for index, source in enumerate(sources):
        if source.nbytes != length:
            raise ValueError(f"cannot reduce {source.nbytes} bytes into {length}")
        inputs[index] = source.flat(0, length)
        if inputs[index] == NULL:
            blocks.append(new_block(length))
            inputs[index] = (<Block>blocks[-1]).data
            source.read(0, <char*>inputs[index], length)
    cdef char* result = target.flat(0, length)
    if result == NULL:
        blocks.append(new_block(length))
        result = (<Block>blocks[-1]).data
    reduction.fold(result, NULL, inputs, len(sources), length // reduction.itemsize, divisor)
    if result != target.flat(0, length):
        target.write(0, result, length, 0)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Arithmetic:
    """The checked arguments of a reduction, and its result."""

    def __init__(self, x, op, int codec=0):
        self.prepare(x, op, codec)

    cdef inline int prepare(self, x, op, int codec) except -1:
        array = as_array(x)
        if array is None:
            array = np.asarray(x)
            self.gives_python_scalar = cnp.PyArray_NDIM(<cnp.ndarray>array) == 0
        elif array is not x:
            self.gives_scalar = isinstance(x, numpy_scalar)
            self.gives_tensor = codec & GIVES_TENSORS and is_torch_tensor(x)
        self.array = <cnp.ndarray>array
        self.reduction = find_reduction(<object>cnp.PyArray_DESCR(self.array), op)
        self.source = numbers_in(self.array)
        return 0

    cpdef cnp.ndarray check_out(self, out, cnp.ndarray like):
        """`out` as an array, if its dtype and size are those of `like`."""
        cdef bint is_scalar = not cnp.PyArray_CheckExact(out) and isinstance(out, numpy_scalar)
        cdef cnp.ndarray array = None if is_scalar else as_array(out)
        if array is None:
            raise TypeError(f"out must be an array, not a {type(out).__name__}")
        if not cnp.PyArray_ISWRITEABLE(array):
            raise ValueError("out is read-only; pass a writable array")
        if cnp.PyArray_DESCR(array) != cnp.PyArray_DESCR(like) and (
            array.dtype.newbyteorder("=") != like.dtype.newbyteorder("=")
        ):
            raise TypeError(f"out holds {array.dtype} and the input {like.dtype}; they must agree")
        if bytes_in(array) != bytes_in(like):
            raise ValueError(f"out has {array.size} elements and the result has {like.size}")
        return array

    cpdef aim(self, out, cnp.ndarray like):
        """Choose where the result goes. `like` is the part of the input that it corresponds to."""
        if out is None:
            self.result_array = empty_like(like)
            self.target = numbers_in(<cnp.ndarray>self.result_array)
            return
        cdef cnp.ndarray array = self.check_out(out, like)
        self.out = out
        self.target = numbers_in(array)
        check_can_hold(&self.target.span)
        if array is not like and self.source.may_overlap(self.target):
            check_overlap(self.array, like, array)

    cpdef aim_at_part(self, out, int rank, int size):
        """Like `aim`, when the result is split along axis 0 as `numpy.array_split` would."""
        cdef size_t start, length, first
        if cnp.PyArray_NDIM(self.array) == 0:
            raise ValueError("reduce_scatter splits axis 0, which a scalar does not have")
        self.rows = cnp.PyArray_DIM(self.array, 0)
        self.row_bytes = self.source.nbytes // (self.rows or 1)
        length = self.part(rank, size, &start)
        if is_writable_array(out) and (
            cnp.PyArray_DESCR(<cnp.ndarray>out) == cnp.PyArray_DESCR(self.array)
        ):
            # Making an array of the part would take longer than a small collective does.
            self.out, self.target = out, numbers_in(<cnp.ndarray>out)
            if self.target.nbytes == length and not self.source.may_overlap(self.target):
                return check_can_hold(&self.target.span)
        first = rank * (self.rows // size) + min(<size_t>rank, self.rows % size)
        rows = self.rows // size + (<size_t>rank < self.rows % size)
        self.aim(out, self.array[first:first + rows])

    cdef inline size_t part(self, size_t rank, size_t size, size_t* start) noexcept:
        """The length of the input's part for `rank`, in bytes, and where it starts."""
        cdef size_t each = self.rows // size, extra = self.rows % size
        start[0] = (rank * each + min(rank, extra)) * self.row_bytes
        return (each + (rank < extra)) * self.row_bytes

    cdef inline void sign(self, Signature* signature) noexcept:
        signature.op = self.reduction.op_code
        signature.type = self.reduction.type_code
        signature.count = self.source.nbytes // self.reduction.itemsize
        signature.rows = self.rows

    cdef inline bint is_in_place(self) noexcept:
        return self.target is not None and self.source.may_overlap(self.target)

    cpdef result(self):
        if self.target is None:
            return None
        if self.out is not None:
            self.target.check_unmoved()
            return self.out
        if self.gives_tensor:
            return as_tensor(self.result_array)
        if self.gives_python_scalar:
            return self.result_array.item()
        return self.result_array[()] if self.gives_scalar else self.result_array


cdef int check_overlap(whole, like, out) except -1:
    like, out = like.squeeze(), out.squeeze()
    in_place = like.ctypes.data == out.ctypes.data and (
        (like.flags.c_contiguous and out.flags.c_contiguous)
        or (like.shape == out.shape and like.strides == out.strides)
    )
    if not in_place and np.shares_memory(whole, out):
        raise ValueError("out partly overlaps the input; pass the input itself or separate memory")
    return 0
