# What the ranks must agree on in a collective.

# An index here is a code on the wire, so only append.
COLLECTIVES = (
    "collective", "allreduce", "barrier", "reduce", "reduce_scatter", "scan", "broadcast",
    "allgather", "gather", "scatter", "alltoall", "split", "connect",
    "allreduce of a mapping", "reduce of a mapping", "grow",
)


cdef inline uint64_t scramble(uint64_t bits) noexcept:
    """No two inputs give the same output."""
    bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9ULL
    return bits ^ bits >> 32


cdef inline uint64_t digest_of(const Signature* signature) noexcept:
    """64 bits that stand for it. They always differ if just one of its three words does."""
    cdef uint64_t head
    memcpy(&head, signature, sizeof(head))
    return scramble(scramble(scramble(head) + signature.count) + signature.rows)
