# A rank's profile in the segment is its Signature, followed by one of these.

cdef struct InputLocation:
    uint64_t inode, offset
    uint32_t process, descriptor

cdef struct Identity:
    uint64_t secret, secret_address
    uint32_t process


@cython.final
cdef class OwnSlab:
    cdef MemoryMap memory
    cdef InputLocation location


@cython.final
cdef class PeerMemory:
    cdef SharedSegment segment
    cdef object slab_at, map_slab
    cdef list own_slabs, mapped_slabs
    cdef const char* inputs[AIO_SEGMENT_MAX_RANKS]
    cdef uint64_t secret
    cdef int processes[AIO_SEGMENT_MAX_RANKS]  # 0 until a rank's process id has been proven

    cdef OwnSlab slab_holding(self, const char* data, size_t nbytes)
    cdef bint announce_input(self, Operand source) except -1
    cdef bint map_inputs(self, size_t nbytes) except -1
    cdef void announce_identity(self) noexcept
    cdef bint recognise(self, int rank) noexcept
