# Keeps a torch tensor's memory in place for as long as an array views it.
#
# Holding a tensor does not hold its memory: `resize_` and `share_memory_` free it. So a second
# storage takes over the ownership, and the tensor's own is left with a pointer to the same bytes.
# Whatever happens to the tensor, the bytes then stay until the loan ends.

loans = {}  # by storage: the address of its Loan
cdef object WHOLE = slice(None)


@cython.final
@cython.no_gc
cdef class Loan:
    """The bytes of a torch storage, as a buffer. `internals` is a `StorageInternals`."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.address, self.size, False, flags)

    cdef bint has_moved(self) except -1:
        if self.storage.data_ptr() == self.address:
            return False
        if self.keeper is not None and self.storage.is_shared():
            # torch leaves it resizable with no allocator, and would crash at the next resize.
            self.copy_field(
                self.storage, self.keeper, self.internals.allocator_offset, sizeof(void*)
            )
        return True

    cdef inline char* field(self, storage, size_t offset) except NULL:
        return <char*><size_t>storage._cdata + offset

    cdef int copy_field(self, to, source, size_t offset, size_t size) except -1:
        memcpy(self.field(to, offset), self.field(source, offset), size)
        return 0

    cdef int begin(self) except -1:
        cdef size_t resizable = self.internals.resizable_offset
        if self.internals.needs_own_pointer(self.storage):
            self.is_frozen = self.storage.resizable()
            self.field(self.storage, resizable)[0] = False
            return 0
        keeper = self.internals.slice_of(self.storage, WHOLE)
        # A slice cannot be resized, and torch's refusal to would leave the tensor's shape wrong.
        self.copy_field(keeper, self.storage, resizable, 1)
        self.storage._swap_data_ptr_(keeper)
        self.keeper = keeper
        return 0

    def __dealloc__(self):
        if self.internals is None:
            return
        cdef size_t resizable = self.internals.resizable_offset
        if loans is not None and loans.get(self.key) == <size_t><PyObject*>self:
            del loans[self.key]
        if self.is_frozen:
            self.field(self.storage, resizable)[0] = True
        elif self.keeper is not None and not self.has_moved():
            self.copy_field(self.keeper, self.storage, resizable, 1)  # `numpy()` may clear it
            self.storage._swap_data_ptr_(self.keeper)


cdef Loan borrow_storage(storage, internals):
    cdef Loan loan = Loan.__new__(Loan)
    loan.storage, loan.key = storage, storage._cdata
    loan.address, loan.size = storage.data_ptr(), storage.nbytes()
    if loan.address == 0:
        raise BufferError("it has no memory of its own, or its storage has been freed")
    if internals is None:
        return loan
    found = loans.get(loan.key)
    if found is not None and (<Loan><PyObject*><size_t>found).address == loan.address:
        return <Loan><PyObject*><size_t>found
    loans[loan.key] = <size_t><PyObject*>loan
    loan.internals = internals
    loan.begin()
    return loan


cdef object view_torch_tensor(tensor):
    cdef size_t itemsize
    if tensor.is_conj() or tensor.is_neg():
        # Resolving makes a copy, which must not pass for a buffer to receive into.
        array = view_torch_tensor(tensor.resolve_conj().resolve_neg())
        array.flags.writeable = False
        return array
    dtype, shape = dtype_of_torch(tensor.dtype), tensor.shape
    storage, itemsize = tensor.untyped_storage(), dtype.itemsize
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = [step * itemsize for step in tensor.stride()]
    loan = borrow_storage(storage, storage_internals())
    return np.ndarray(shape, dtype, loan, tensor.storage_offset() * itemsize, strides)


cdef object view_lease(tensor, tuple lent):
    """A lease holds the memory by itself, and has a storage's `data_ptr`."""
    cdef Loan loan = Loan.__new__(Loan)
    loan.storage, loan.address, loan.size, shape, offset, strides = lent
    return np.ndarray(shape, dtype_of_torch(tensor.dtype), loan, offset, strides)


cdef inline PyObject* loan_behind(owner) noexcept:
    """The Loan whose memory `owner` views, or NULL."""
    cdef PyObject* base = <PyObject*>owner
    while base != NULL and cnp.PyArray_Check(<object>base):
        base = cnp.PyArray_BASE(<cnp.ndarray>base)
    return base if base != NULL and type(<object>base) is Loan else NULL


cdef inline bint has_moved(owner) except -1:
    """Whether `owner` views memory that its tensor has left behind."""
    cdef PyObject* loan = loan_behind(owner)
    return loan != NULL and (<Loan>loan).has_moved()


cpdef int check_unmoved(owner) except -1:
    """Raise if what was written to `owner` has not reached the tensor that it was made from."""
    if has_moved(owner):
        raise StateError(TENSOR_MOVED)
    return 0
