cdef class FabricLink(PacketLink):
    cdef size_t least_pickup
    cdef Queue parked  # the sends that wait for their turn to offer an extent
    cdef uint64_t offered_length  # or 0, if nothing is on offer
    cdef uint64_t rests_until

    # What the peer has offered.
    cdef aio_extent extent
    cdef uint32_t pickup_number
    cdef bint is_offer_new, has_offer
    cdef Destination destination
    cdef char* landed_at
    cdef char* rescued

    cdef Operation access
    cdef uint64_t releases_seen
    cdef int transfer_ticks

    cdef bint is_withdrawal_next(self) noexcept
    cdef int on_offer(self, Header* header, const char* payload) except -1
    cdef int start_pickup(self) except -1
    cdef int commit_pickup(self) except -1
    cdef void forget_pickup(self) noexcept
    cdef int on_answer(self) except -1
    cdef int start_transfer(self, aio_transfer* transfer, char* data, aio_extent extent,
                            bint writes) except -1
    cdef int end_access(self) except -1


@cython.final
cdef class FabricAccess(Operation):
    cdef FabricLink link
    cdef Operand operand


@cython.final
cdef class Exposure:
    cdef FabricPort port
    cdef RegionView view
    cdef aio_registration registration
    cdef int process
