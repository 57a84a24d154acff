cdef struct CollectiveEnvelope:
    uint64_t meta_size
    uint64_t body_size
    Layout layout


@cython.final
cdef class CollectivePayload:
    cdef CollectiveEnvelope header
    cdef readonly Operand contents

    cdef int copy_contents(self) except -1


@cython.final
cdef class Landing:
    cdef CollectiveEnvelope envelope
    cdef bytes meta
    cdef object storage
    cdef size_t late_swap
    cdef Operand contents

    cdef Operand allocate(self)
    cdef Operand fit(self, Operand out, size_t offset)
    cdef object result(self, int codec)


cdef size_t carried_bytes(const CollectiveEnvelope* envelope, size_t riding_bytes) noexcept
cdef bint is_plainly_like(const Layout* theirs, const Layout* ours) noexcept
cdef CollectivePayload payload_of_bytes(Operand contents, uint16_t format, uint64_t limit)
cdef CollectivePayload new_payload(data, uint64_t limit, int codec)
cdef Landing new_landing(const CollectiveEnvelope* envelope, uint64_t limit, Operand out,
                         size_t offset)
