@cython.final
cdef class Operand:
    cdef object owner, head_owner
    cdef char* head
    cdef size_t head_size
    cdef aio_span span
    cdef aio_cursor body
    cdef Layout layout
    cdef size_t swap  # if not 0, units of this size are in the other byte order in memory
    cdef readonly size_t nbytes

    cpdef Operand part(self, size_t start, size_t nbytes)
    cdef void prepend(self, bytes head) noexcept
    cdef int swap_in_place(self, size_t unit) except -1
    cdef inline size_t clip(self, size_t offset, size_t length) noexcept
    cdef inline char* flat(self, size_t offset, size_t length) noexcept
    cdef void read(self, size_t offset, char* to, size_t length) noexcept
    cdef void write(self, size_t offset, const char* source, size_t length, size_t total) noexcept
    cdef void copy_range(self, Operand source, size_t offset, size_t length, size_t total) noexcept
    cpdef int check_unmoved(self) except -1
    cdef bint is_same_memory(self, Operand other) noexcept
    cdef bint may_overlap(self, Operand written) noexcept
    cdef void bounds(self, size_t index, size_t* low, size_t* high) noexcept


cdef size_t swap_unit(dtype) except 0
cdef Operand numbers_in(cnp.ndarray array)
cdef Operand operand_for(data, bint writable)
cdef Operand operand_at(owner, char* data, size_t nbytes)
cdef Operand operand_of_payload(Payload payload)
