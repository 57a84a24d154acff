cdef class PacketLink(AccompaniedLink):
    cdef aio_flow flow
    cdef FabricPort port
    cdef Companion companion
    cdef size_t packet_room  # for frames

    cdef char opening[MAX_OPENING]
    cdef size_t opening_size
    cdef uint64_t spoke_at
    cdef size_t read_offset  # in the first packet of the inbox
    cdef object end_cause

    cdef readonly bint is_reachable  # a probe has got through since either side last moved
    cdef readonly uint64_t detoured_packets
    cdef bint is_closing, is_ticking, is_probing, awaits_pong
    cdef uint32_t oldest_at_tick
    cdef int quiet_ticks, missed_probes

    cdef bint can_reach_peer(self) noexcept
    cdef aio_packet* new_packet(self, Header* header) except NULL
    cdef int send_opening(self) except -1
    cdef inline bint is_holding(self) noexcept
    cdef inline bint has_room(self) noexcept
    cdef int after_sending(self) except -1
    cdef int ring_bell(self) except -1
    cdef int send_on_detour(self) except -1
    cdef int ping(self) except -1
    cdef int on_pong(self, uint32_t probe) except -1
    cdef int lose_track(self) except -1
    cdef inline int ensure_ticking(self) except -1
    cdef bint deliver_frames(self) except -1
    cdef bint has_work(self) noexcept

    cdef bint may_deliver(self) noexcept
    cdef int hand_over(self, Header* header, const char* payload) except -1
    cdef bint see_to_transfers(self) except -1
    cdef bint watch_transfers(self) except -1
    cdef void stop_transfers(self) noexcept
