cdef extern from "aiocomm/_engine/fabric/fabric.h" nogil:
    enum:
        AIO_OFFER, AIO_COMMIT, AIO_WITHDRAW, AIO_REVOKE, AIO_RELEASE, AIO_FENCE, AIO_NUDGE
        OFI_DELIVERY_COMPLETE
    ctypedef enum aio_state:
        AIO_IDLE, AIO_WANTED, AIO_RUNNING, AIO_SUCCEEDED, AIO_FAILED
    ctypedef struct aio_prefix:
        uint32_t number
    ctypedef struct aio_extent:
        uint64_t address, key, length
    ctypedef struct aio_registration:
        void* mr
    ctypedef struct aio_packet:
        uint32_t length
        aio_prefix prefix
        char* frames
    ctypedef struct aio_packets:
        aio_packet* first
        size_t count
    ctypedef struct aio_provider:
        void* fabric
        void* domain
        void* addresses
        void* queue
        void* endpoint
        void* events
        bint repeats_errors
        int64_t identity
        uint64_t mr_mode, key_mask, write_flags
        size_t inject_size, packet_size, receives
        bint sends_by_itself
        int tcp_watcher
        const char* tcp_address
        size_t tcp_address_size
    ctypedef struct aio_port:
        aio_provider provider
    ctypedef struct aio_transfer:
        aio_state state
    ctypedef struct aio_flow:
        aio_port* port
        void* owner
        uint64_t token, peer_token, peer
        int64_t neighbour
        int socket
        bint needs_poll, is_out_of_memory, knows_peer, is_detoured
        aio_packets unacknowledged, inbox
        aio_packet* unsent
        size_t sends_awaited, weight_delivered
        bint has_spoken, was_refused, owes_probe
        uint32_t probe, peers_probe
        aio_registration offered
        uint64_t offer, offer_answered, peers_offer, peers_offer_answered
        bint offer_was_read
        aio_transfer pickup, access
        uint64_t revoked, released, peer_revoked
        uint32_t fences_due

    void aio_port_start(aio_port* port, int doorbell, uint64_t seed)
    bint aio_port_open(aio_port* port, const aio_provider* provider)
    void aio_port_close(aio_port* port)
    bint aio_port_insert(aio_port* port, const char* address, uint64_t* peer)
    void aio_port_greet(aio_port* port, uint64_t peer)
    bint aio_is_open_here(int64_t identity)
    void aio_port_end(aio_port* port)
    int aio_port_progress(aio_port* port)
    bint aio_port_may_sleep(aio_port* port)
    bint aio_port_add(aio_port* port, aio_flow* flow, uint64_t random)
    void aio_port_remove(aio_flow* flow)
    aio_flow* aio_port_take_news(aio_port* port)

    bint aio_expose(aio_port* port, aio_registration* registration, const void* data, size_t length,
                    bint is_writable, aio_extent* extent)
    void aio_deregister(aio_registration* registration)
    void aio_pools_trim(aio_port* port)

    aio_packet* aio_flow_new_packet(aio_flow* flow, size_t frame_bytes)
    void aio_flow_send(aio_flow* flow, aio_packet* packet)
    void aio_flow_notify(aio_flow* flow, int kind, int flags, uint64_t serial)
    bint aio_flow_transmit(aio_flow* flow)
    bint aio_flow_has_window(const aio_flow* flow)
    void aio_flow_acknowledge(aio_flow* flow)
    void aio_flow_detour(aio_flow* flow)
    void aio_flow_forget_oldest(aio_flow* flow)
    void aio_flow_accept_copy(aio_flow* flow, const char* data, size_t length)
    void aio_flow_delivered(aio_flow* flow)

    void aio_transfer_start(aio_flow* flow, aio_transfer* transfer, char* data, aio_extent extent,
                            bint writes)
    void aio_transfer_stop(aio_flow* flow, aio_transfer* transfer)
    void aio_flow_answer(aio_flow* flow, uint64_t offer, bint has_read)
    void aio_flow_await_answer(aio_flow* flow)
    void aio_flow_await_release(aio_flow* flow)


cdef enum:
    # After a packet, if the provider has no wait descriptor. A peer that has said nothing for half
    # of this also sends a frame through TCP, so the backoff that follows rarely delays anything.
    STAYS_AWAKE = 200 * MICROSECOND


@cython.final
cdef class Alarm:
    cdef Scheduler scheduler
    cdef object timer
    cdef uint64_t due

    cdef int ring_within(self, uint64_t delay, callback) except -1
    cdef int stop(self) except -1


cdef class FabricPort(Pollable):
    cdef aio_port port
    cdef bytes address
    cdef LinkSet link_set
    cdef readonly bint has_descriptor
    cdef Link spinner  # it polls the provider, for as long as it is active
    cdef set refused, ticking
    cdef Alarm next_look, next_tick
    cdef uint64_t heard_at, busy_until, backoff
    cdef Py_ssize_t link_count

    @cython.final
    cdef int progress(self) except -1
    cdef int drain(self) except -1
    cdef inline void set_spinner(self, Link link) noexcept
    cdef inline void note_activity(self) noexcept
    cdef inline void expect_transfer(self, uint64_t size) noexcept
    cdef int add(self, aio_flow* flow) except -1
    cdef int remove(self, Link link, aio_flow* flow) except -1
    cdef int retry_later(self, Link link) except -1
    cdef int keep_ticking(self, Link link) except -1
