"""Reductions: finds the kernel for a dtype and an op. reduce_table.h says what a kernel does."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc

import numpy as np

cnp.import_array()

cdef extern from "reduce_table.h" nogil:
    enum:
        AIO_OP_AVG

    int aio_reduce_variant_count()
    const char *aio_reduce_variant_name(int variant)
    void *aio_reduce_kernel(int variant, int type_code, int op_code)


# In the order of the enums in reduce_table.h.
REDUCTION_OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "land", "lor")
REDUCTION_TYPES = (
    "bool",
    "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
    "complex64", "complex128",
)

cdef int _widest_reduce_variant = aio_reduce_variant_count() - 1

# {dtype: {op: Reduction}}, which spares a lookup the cost of building and hashing a pair.
cdef dict _reductions_by_dtype = {}


@cython.final
cdef class Reduction:
    """One op on one dtype. Get it from `find_reduction`."""

    def __init__(self):
        raise TypeError("A Reduction cannot be made directly. Call find_reduction(dtype, op).")

    def __repr__(self):
        return f"<Reduction {self.op} of {self.dtype}>"

    def apply(self, out, inputs, int divisor=1, *, copy=None):
        """Fold `inputs` in order into `out`, and into `copy` too if it is given.

        All are C-contiguous arrays of the same byte length, whose bytes are read as `self.dtype`
        whatever their own dtype. `out` may be one of the inputs. A floating-point or complex
        sum or avg is divided by `divisor` before it is rounded.
        """
        cdef tuple arrays = tuple(inputs)
        cdef Py_ssize_t n_inputs = len(arrays), index
        if n_inputs == 0:
            raise ValueError("A reduction needs at least one input.")
        if divisor < 1:
            raise ValueError(f"divisor must be at least 1, not {divisor}.")
        if divisor > 1 and not self.divides:
            raise ValueError(f"{self.op!r} of {self.dtype} takes no divisor. Use 'avg'.")

        cdef char *result = _reduction_output(out, "out", -1)
        cdef Py_ssize_t size = cnp.PyArray_NBYTES(<cnp.ndarray>out)
        if size % self.itemsize:
            raise ValueError(f"out has {size} bytes, which is not a whole number of {self.dtype}.")
        cdef char *duplicate = NULL
        if copy is not None:
            duplicate = _reduction_output(copy, "copy", size)
            _refuse_partial_overlap(result, duplicate, size)

        cdef char *source
        cdef const void **sources = <const void **>PyMem_Malloc(n_inputs * sizeof(void *))
        if sources == NULL:
            raise MemoryError()
        try:
            for index in range(n_inputs):
                source = _reduction_operand(arrays[index], "each input", size)
                _refuse_partial_overlap(source, result, size)
                if duplicate != NULL:
                    _refuse_partial_overlap(source, duplicate, size)
                sources[index] = source
            self.fold(result, duplicate, sources, <int>n_inputs, size // self.itemsize, divisor)
        finally:
            PyMem_Free(sources)


cdef char *_reduction_operand(object operand, str role, Py_ssize_t size) except? NULL:
    """The memory of an array of `size` bytes, or of any size if that is negative."""
    if not cnp.PyArray_Check(operand):
        raise TypeError(f"{role} must be a NumPy array, not {type(operand).__name__}.")
    cdef cnp.ndarray array = <cnp.ndarray>operand
    if operand.dtype.hasobject:
        raise TypeError(f"{role} must hold numbers, not Python objects.")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(f"{role} must be C-contiguous. Use numpy.ascontiguousarray().")
    if size >= 0 and cnp.PyArray_NBYTES(array) != size:
        raise ValueError(f"{role} must have {size} bytes, as out does, not {operand.nbytes}.")
    return cnp.PyArray_BYTES(array)


cdef char *_reduction_output(object operand, str role, Py_ssize_t size) except? NULL:
    cdef char *memory = _reduction_operand(operand, role, size)
    if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>operand):
        raise ValueError(f"{role} is read-only. Pass a writable array.")
    return memory


cdef int _refuse_partial_overlap(const char *first, const char *second, Py_ssize_t size) except -1:
    if first != second and first < second + size and second < first + size:
        raise ValueError(
            "An output partly overlaps another array. Pass the same memory or separate memory."
        )
    return 0


cpdef Reduction find_reduction(dtype, op):
    """The fastest kernel this CPU has for `op` on `dtype`, taken in native byte order."""
    cdef dict by_op
    if type(op) is str and cnp.PyArray_DescrCheck(dtype):
        by_op = _reductions_by_dtype.get(dtype)
        if by_op is not None:
            found = by_op.get(op)
            if found is not None:
                return <Reduction>found
    return _find_and_cache_reduction(dtype, op)


cdef Reduction _find_and_cache_reduction(dtype, op):
    cdef Reduction reduction = _make_reduction(dtype, op, _widest_reduce_variant)
    by_op = _reductions_by_dtype.setdefault(reduction.dtype, {})
    _reductions_by_dtype[np.dtype(dtype)] = by_op
    reduction = by_op.setdefault(reduction.op, reduction)
    # Of the endless other spellings, only the likely one is kept.
    by_op[reduction.op.upper()] = reduction
    return reduction


def reduction_for(dtype, op, instructions):
    """Like `find_reduction`, but with one of `supported_vector_instructions()`."""
    supported = supported_vector_instructions()
    if instructions not in supported:
        raise ValueError(f"This CPU cannot run {instructions!r}. Use {' or '.join(supported)}.")
    return _make_reduction(dtype, op, supported.index(instructions))


def vector_instructions():
    """The instruction set that reductions use."""
    return aio_reduce_variant_name(_widest_reduce_variant).decode()


def supported_vector_instructions():
    """The instruction sets that this CPU can reduce with, narrowest first."""
    return [aio_reduce_variant_name(i).decode() for i in range(_widest_reduce_variant + 1)]


cdef Reduction _make_reduction(dtype, op, int variant):
    op_name = op.strip().lower() if isinstance(op, str) else None
    if op_name not in REDUCTION_OPS:
        raise ValueError(f"Unknown reduction op {op!r}. Use one of: {', '.join(REDUCTION_OPS)}.")
    dtype = np.dtype(dtype)
    if dtype.name not in REDUCTION_TYPES:
        raise TypeError(
            f"Cannot reduce dtype {dtype}. "
            f"Convert the array with astype() to one of: {', '.join(REDUCTION_TYPES)}."
        )

    cdef Reduction reduction = Reduction.__new__(Reduction)
    reduction.op_code = REDUCTION_OPS.index(op_name)
    reduction.op = REDUCTION_OPS[reduction.op_code]
    reduction.type_code = REDUCTION_TYPES.index(dtype.name)
    # Going through the scalar type drops the byte order and any metadata.
    reduction.dtype = np.dtype(dtype.type)
    reduction.itemsize = dtype.itemsize
    reduction.is_half = dtype.name in ("float16", "bfloat16")
    reduction.averages = reduction.op_code == AIO_OP_AVG
    cdef void *kernel = aio_reduce_kernel(variant, reduction.type_code, reduction.op_code)
    if kernel == NULL:
        raise TypeError(f"Cannot reduce {dtype.name} with {op_name!r}. {_reduction_hint(op_name)}")
    reduction.fold = <fold_function>kernel
    reduction.divides = kernel == aio_reduce_kernel(variant, reduction.type_code, AIO_OP_AVG)
    return reduction


cdef str _reduction_hint(str refused_op):
    if refused_op == "avg":
        return "Convert the array to a floating-point dtype, or use 'sum' and divide the result."
    if refused_op in ("min", "max"):
        return "Complex numbers have no order: reduce abs(x), x.real or x.imag instead."
    return "Bitwise ops need integers or bool: view the array as integers, or use 'land' or 'lor'."
