# Memory that the engine allocates for results.

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject* kind, cnp.dtype stolen_dtype, int ndim,
                                cnp.npy_intp* shape, cnp.npy_intp* strides, void* data, int flags,
                                PyObject* parent)

cdef enum:
    LARGE_BLOCK = 256 * KiB
    MAX_SPARE_BYTES = 256 * MiB
    MAX_SPARE_BLOCKS = 64

cdef struct Mapping:
    char* data
    size_t size

# Fresh pages cost several times a copy, so the mappings of dropped results are used again.
cdef Mapping spare_blocks[MAX_SPARE_BLOCKS]
cdef int spare_count = 0
cdef size_t spare_bytes = 0
cdef int block_users = 0  # spares are kept only while an engine is running


cdef char* map_private(size_t size, bint huge) except NULL:
    # Only whole, aligned stretches become huge pages.
    cdef bint aligns = huge and size >= HUGE_PAGE
    cdef char* data = map_aligned_pages(size, HUGE_PAGE) if aligns else map_pages(-1, size)
    if data == NULL:
        raise MemoryError(f"cannot allocate {size} bytes")
    if size >= HUGE_PAGE:
        advise_huge_pages(data, size, huge)
    return data


cdef inline void prefer_huge_pages(char* data, size_t size) noexcept:
    advise_huge_pages(<char*>round_up(<size_t>data, PAGE), size - PAGE, True)


cdef Mapping take_spare(int index) noexcept:
    global spare_count, spare_bytes
    cdef Mapping mapping = spare_blocks[index]
    spare_count -= 1
    spare_bytes -= mapping.size
    memmove(&spare_blocks[index], &spare_blocks[index + 1], (spare_count - index) * sizeof(Mapping))
    return mapping


cdef void trim_spares(size_t max_bytes, int max_count) noexcept:
    cdef Mapping oldest
    while spare_bytes > max_bytes or spare_count > max_count:
        oldest = take_spare(0)
        unmap_pages(oldest.data, oldest.size)


cdef void count_block_users(int change) noexcept:
    global block_users
    block_users += change
    if block_users == 0:
        trim_spares(0, 0)


@cython.final
@cython.no_gc
cdef class Block:
    """Aligned, uninitialised memory that arrays can be views of."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        global spare_count, spare_bytes
        free(self.allocation)
        if self.mapped > MAX_SPARE_BYTES or (self.mapped and block_users == 0):
            unmap_pages(self.data, self.mapped)
        elif self.mapped:
            trim_spares(MAX_SPARE_BYTES - self.mapped, MAX_SPARE_BLOCKS - 1)
            spare_blocks[spare_count] = Mapping(self.data, self.mapped)
            spare_count += 1
            spare_bytes += self.mapped


cdef Block new_block(size_t size):
    cdef Block block = Block.__new__(Block)
    cdef size_t mapped
    cdef int index
    block.size = size
    if size < LARGE_BLOCK:
        block.allocation = malloc(size + ALIGNMENT)
        if block.allocation == NULL:
            raise MemoryError(f"cannot allocate {size} bytes")
        block.data = <char*>round_up(<size_t>block.allocation, ALIGNMENT)
        return block
    mapped = round_up(size, PAGE)
    for index in range(spare_count - 1, -1, -1):
        if mapped <= spare_blocks[index].size <= mapped + mapped // 8:
            mapped = spare_blocks[index].size
            block.data = take_spare(index).data
            break
    else:
        block.data = map_private(mapped, True)
        populate_pages(block.data + mapped - mapped % HUGE_PAGE, mapped % HUGE_PAGE)
    block.mapped = mapped
    return block


cdef object array_on(Block block, cnp.dtype dtype, int ndim, cnp.npy_intp* shape):
    Py_INCREF(dtype)
    array = PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, ndim, shape, NULL, block.data, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, block)
    return array


def recycled_array(shape, dtype):
    """Like `numpy.empty`, but a large array reuses the pages of one that was dropped."""
    cdef size_t nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE_BLOCK:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, new_block(nbytes))


cdef object empty_like(cnp.ndarray like):
    cdef size_t nbytes = cnp.PyArray_NBYTES(like)
    cdef int ndim = cnp.PyArray_NDIM(like)
    cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(like)
    if nbytes >= LARGE_BLOCK:
        return array_on(new_block(nbytes), dtype, ndim, cnp.PyArray_DIMS(like))
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, ndim, cnp.PyArray_DIMS(like), NULL, NULL, 0, NULL
    )
