@cython.final
cdef class ExchangePlan:
    cdef int kind, rank, size, root, codec
    cdef uint64_t limit
    cdef readonly list payloads
    cdef int first_source, source_count
    cdef object out, own_data
    cdef Operand buffer
    cdef list places, landings
    cdef size_t landed_bytes

    # What did not ride with the envelopes, by destination and by source. None for nothing.
    cdef list outgoing, incoming
    cdef size_t longest
    cdef bint overwrites_in_step  # a payload for another rank lies where that rank's will land

    cdef int prepare(self, int kind, int rank, int size, uint64_t limit, data, int root,
                     out, int codec) except -1
    cdef int check_places_apart(self) except -1
    cdef list wrap_each(self, items)
    cdef list wrap_rows(self, cnp.ndarray table)
    cdef inline CollectivePayload own_payload(self)
    cdef size_t longest_rest(self, size_t riding_bytes) noexcept

    cdef int add_landing(self, const CollectiveEnvelope* envelope) except -1
    cdef int complete_landings(self) except -1
    cdef bint is_overwritten(self, Operand piece) except -1
    cdef int land(self, const char** records, size_t riding_bytes) except -1
    cdef bint land_plainly(self, const char** records, size_t riding_bytes) except -1
    cdef Operand rest_of(self, Operand contents, size_t carried)
    cpdef result(self)


cdef ExchangePlan new_exchange_plan(int kind, int rank, int size, uint64_t limit, data, int root,
                                    out, int codec)
