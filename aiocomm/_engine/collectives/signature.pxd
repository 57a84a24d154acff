cdef enum:
    KIND_ALLREDUCE = 1
    KIND_BARRIER, KIND_REDUCE, KIND_REDUCE_SCATTER, KIND_SCAN
    KIND_BROADCAST, KIND_ALLGATHER, KIND_GATHER, KIND_SCATTER, KIND_ALLTOALL
    KIND_GROW = 15

cdef struct Signature:  # aiocomm/collectives/signature.py reads and writes the same layout
    uint8_t kind, op, type, flags
    uint32_t root
    uint64_t count, rows

cdef uint64_t digest_of(const Signature* signature) noexcept
