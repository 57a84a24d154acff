# A link over a fabric, whose large payloads, puts and gets move straight between users' buffers.
#
# A sender offers an extent, the receiver reads it and answers, and the sender commits it. Nothing
# counts before the commit, so a cancelled send never arrives, whatever had been read. And a peer
# only ever reads a message's buffer: every write to one is the work of this side's own provider.

cdef enum:
    REST_AFTER_REFUSED_REGISTRATION = 10 * MILLISECOND
    TICKS_OF_REFUSAL = 3
    TICKS_BEFORE_NUDGE = 20


cdef class FabricLink(PacketLink):
    """A subclass also provides `on_release`."""

    def __cinit__(self):
        self.parked = Queue.__new__(Queue)

    def set_extents(self, size_t least, size_t most):
        self.least_pickup, self.max_pickup = least, most

    @property
    def longest_transfer(self):
        return self.max_pickup

    # Offering.

    cdef bint leave_for_pickup(self, Outgoing lender, uint32_t number, aio_cursor* payload,
                               Meanwhile meanwhile) except -1:
        cdef const char* data = NULL
        cdef size_t length = min(aio_adjacent(payload, payload.offset, &data), self.max_pickup)
        cdef aio_extent extent
        if length < self.least_pickup or not self.is_reachable or self.scheduler.has_left_loop:
            return False
        if self.offered_length:
            self.parked.append(lender)
            self.send_opening()
            return True
        if self.lender is not None or self.scheduler.recent_time() < self.rests_until:
            return False
        if not aio_expose(&self.port.port, &self.flow.offered, data, length, False, &extent):
            self.rests_until = aio_now() + REST_AFTER_REFUSED_REGISTRATION
            return False
        self.flow.offer += 1
        self.offered_length = length
        self.borrow_from(lender)
        self.port.expect_transfer(length)
        cdef Header header = make_header(AIO_OFFER, number, self.flow.offer)
        header.length = sizeof(aio_extent)
        cdef aio_packet* packet = self.new_packet(&header)
        memcpy(<char*>&packet.prefix + packet.length - sizeof(extent), &extent, sizeof(extent))
        aio_flow_send(&self.flow, packet)
        self.after_sending()
        return True

    cdef bint has_pickup_out(self) noexcept:
        return self.offered_length != 0

    cdef int on_answer(self) except -1:
        # A key from before the port was closed may have led the peer to other memory.
        cdef bint counts = self.flow.offer_was_read and self.flow.offered.mr != NULL
        cdef size_t length = self.offered_length if counts else 0
        cdef Outgoing lender = self.lender
        aio_deregister(&self.flow.offered)
        aio_flow_notify(&self.flow, AIO_COMMIT if counts else AIO_WITHDRAW, 0, self.flow.offer)
        self.offered_length = 0
        self.lender = None
        self.scheduler.spend(length)
        if self.parked.size:
            self.enqueue(<Outgoing>self.parked.pop())
        return lender.picked_up(length)

    cdef size_t withdraw_pickup(self) noexcept:
        if self.offered_length == 0 or self.scheduler.forked:
            return 0
        aio_flow_notify(&self.flow, AIO_WITHDRAW, 0, self.flow.offer)
        aio_flow_await_answer(&self.flow)
        self.offered_length = 0
        self.lender = None
        return 0

    cdef int stop_borrowing(self) except -1:
        self.withdraw_pickup()
        return 0

    cdef int end_pickup(self) except -1:
        cdef Outgoing lender = self.lender
        while self.parked.size:
            self.enqueue(<Outgoing>self.parked.pop())
        return lender.picked_up(self.withdraw_pickup()) if self.offered_length else self.drain()

    # Picking up.

    cdef bint may_deliver(self) noexcept:
        """The frames after a withdrawal go where the read is still writing."""
        return self.flow.pickup.state != AIO_RUNNING or not self.is_withdrawal_next()

    cdef bint is_withdrawal_next(self) noexcept:
        cdef aio_packet* packet = self.flow.inbox.first
        return (
            packet.length > sizeof(aio_prefix) + self.read_offset
            and packet.frames[self.read_offset] == AIO_WITHDRAW
        )

    cdef int hand_over(self, Header* header, const char* payload) except -1:
        if header.kind < AIO_OFFER:
            if self.has_offer and header.kind == FRAME_DATA and header.number == self.pickup_number:
                self.fail(self.sink.protocol_error("data that it had offered"))
                return 0
            return self.sink.on_frame(header, payload)
        if header.kind == AIO_OFFER:
            self.on_offer(header, payload)
        elif header.kind == AIO_COMMIT:
            self.commit_pickup()
        elif header.kind == AIO_WITHDRAW:
            self.forget_pickup()
        elif header.kind == AIO_FENCE:
            self.flow.fences_due -= self.flow.fences_due > 0
            aio_port_close(&self.port.port)
        elif header.kind > AIO_NUDGE:
            self.sink.on_frame(header, payload)  # which knows what to say of it
        return 0

    cdef int on_offer(self, Header* header, const char* payload) except -1:
        if header.length == sizeof(aio_extent) and not self.has_offer:
            memcpy(&self.extent, payload, sizeof(aio_extent))
            if 0 < self.extent.length <= self.max_pickup and header.tag > self.flow.peers_offer:
                self.flow.peers_offer, self.pickup_number = header.tag, header.number
                self.has_offer = self.is_offer_new = True
                return 0
        self.fail(self.sink.protocol_error("a malformed offer"))
        return 0

    cdef int start_pickup(self) except -1:
        cdef Destination destination = self.sink.destination_of(self.pickup_number)
        if destination is not None and self.is_offer_new and not destination.is_matched():
            # Its receive may be about to come, and would save a copy.
            self.is_offer_new = False
            self.flow.needs_poll = True
            return 0
        if destination is not None and self.is_reachable:  # or its key may be of an older endpoint
            self.landed_at = destination.landing(self.extent.length, False)
        if self.landed_at == NULL:
            aio_flow_answer(&self.flow, self.flow.peers_offer, False)
            return 0
        self.destination = destination
        destination.set_lent(destination.landing(self.extent.length, True) == NULL)
        return self.start_transfer(&self.flow.pickup, self.landed_at, self.extent, False)

    cdef void stop_landing(self, bint keeps_bytes) noexcept:
        if self.scheduler.forked:
            return
        aio_transfer_stop(&self.flow, &self.flow.pickup)
        if keeps_bytes and self.flow.pickup.state == AIO_SUCCEEDED:
            self.rescued = <char*>malloc(self.extent.length)
            if self.rescued != NULL:
                memcpy(self.rescued, self.landed_at, self.extent.length)
        self.landed_at = self.rescued
        self.destination.set_lent(False)

    cdef int commit_pickup(self) except -1:
        cdef Destination destination = self.destination
        cdef Header header = make_header(FRAME_DATA, self.pickup_number, 0)
        header.length = self.extent.length
        if self.flow.pickup.state != AIO_SUCCEEDED:
            self.fail(self.sink.protocol_error("the commit of bytes that had not been read"))
        elif self.sink.destination_of(self.pickup_number) is not destination:
            pass  # it has been dropped
        elif self.landed_at == NULL:
            self.fail(MemoryError())
        elif self.landed_at == destination.landing(header.length, False):
            destination.set_lent(False)
            destination.landed(header.length)
        else:  # its receive has come or gone meanwhile
            self.sink.on_frame(&header, self.landed_at)
        self.forget_pickup()
        self.scheduler.spend(header.length)
        return 0

    cdef void forget_pickup(self) noexcept:
        aio_transfer_stop(&self.flow, &self.flow.pickup)
        if self.destination is not None:
            self.destination.set_lent(False)
        free(self.rescued)
        self.landed_at = self.rescued = NULL
        self.flow.pickup.state = AIO_IDLE
        self.has_offer = False
        self.destination = None

    # Puts and gets.

    @critical
    def start_access(self, Operand operand not None, lease, uint64_t offset, bint writes):
        """The request's result is false if the provider has not done it, or not all of it."""
        cdef FabricAccess access = FabricAccess.__new__(FabricAccess)
        cdef aio_extent extent = aio_extent(lease.address + offset, lease.key, operand.nbytes)
        access.scheduler, access.link, access.operand = self.scheduler, self, operand
        request = new_request(self.scheduler, access)
        if not self.broken:  # the lease may have been revoked while this loop was not looking
            self.port.drain()
            while self.scheduler.poll(self.companion.link):
                pass
        if not self.holds(lease):
            access.finish(False)
            return request
        self.access = access
        self.start_transfer(&self.flow.access, operand.flat(0, operand.nbytes), extent, writes)
        self.port.progress()
        self.end_access()
        return request

    def holds(self, lease):
        return (
            lease.revocations == self.flow.peer_revoked and self.is_reachable
            and not (self.broken or self.is_closing) and self.end_cause is None
        )

    cdef int end_access(self) except -1:
        cdef aio_state state = self.flow.access.state
        if self.access is None or state in (AIO_WANTED, AIO_RUNNING):
            return False
        access, self.access = self.access, None
        self.flow.access.state = AIO_IDLE
        (<FabricAccess>access).operand = None
        (<Operation>access).finish(state == AIO_SUCCEEDED)
        return True

    @property
    def revocations(self):
        return self.flow.revoked

    @property
    def releases(self):
        """How many of the revocations the peer has obeyed. Once it has closed, more than all."""
        return 0 if self.flow.fences_due else self.flow.released

    @critical
    def revoke_leases(self):
        self.flow.revoked += 1
        if not self.broken:
            aio_flow_notify(&self.flow, AIO_REVOKE, 0, self.flow.revoked)
            self.after_sending()

    def await_release(self):
        """Give the peer a millisecond to say that it has let go."""
        if not (self.broken or self.flow.is_detoured):
            aio_flow_await_release(&self.flow)

    # All transfers.

    cdef int start_transfer(self, aio_transfer* transfer, char* data, aio_extent extent,
                            bint writes) except -1:
        self.transfer_ticks = 0
        self.port.expect_transfer(extent.length)
        aio_transfer_start(&self.flow, transfer, data, extent, writes)
        self.flow.needs_poll = True
        self.scheduler.activate(self)
        self.scheduler.activate(self.port)
        self.ensure_ticking()
        return self.ring_bell() if transfer == &self.flow.access else 0

    cdef bint see_to_transfers(self) except -1:
        cdef bint progressed = self.end_access()
        if self.has_offer and self.destination is None:
            if self.flow.peers_offer > self.flow.peers_offer_answered:
                self.start_pickup()
                progressed = True
        if self.offered_length and self.flow.offer_answered == self.flow.offer:
            self.on_answer()
            progressed = True
        if self.parked.size and self.offered_length == 0 and self.pending.size == 0:
            self.enqueue(<Outgoing>self.parked.pop())
        if self.flow.released != self.releases_seen:
            self.releases_seen = self.flow.released
            self.on_release()
        return progressed

    cdef bint has_work(self) noexcept:
        return PacketLink.has_work(self) or (
            self.parked.size and not (self.offered_length or self.pending.size or self.broken)
        )

    cdef bint watch_transfers(self) except -1:
        """A transfer that a running peer never finishes must not wait for ever."""
        cdef aio_transfer* transfer
        cdef bint needs_tick = False
        self.transfer_ticks += 1
        for index in range(2):
            transfer = &self.flow.access if index else &self.flow.pickup
            if transfer.state == AIO_WANTED and self.transfer_ticks > TICKS_OF_REFUSAL:
                aio_transfer_stop(&self.flow, transfer)
            needs_tick |= transfer.state == AIO_WANTED
            if transfer.state == AIO_RUNNING and not self.flow.is_detoured:
                needs_tick = True
                self.ring_bell()
                if self.transfer_ticks % TICKS_BEFORE_NUDGE == 0:
                    aio_flow_notify(&self.flow, AIO_NUDGE, 0, 0)
        return needs_tick

    cdef void stop_transfers(self) noexcept:
        aio_transfer_stop(&self.flow, &self.flow.pickup)
        aio_transfer_stop(&self.flow, &self.flow.access)

    @critical
    def flush(self, on_done):
        if not self.broken:
            aio_transfer_stop(&self.flow, &self.flow.access)
            aio_flow_notify(&self.flow, AIO_RELEASE, 0, UINT64_MAX)
        return PacketLink.flush(self, on_done)

    @critical
    def destroy(self):
        if self.flow.port != NULL:
            self.withdraw_pickup()
            self.forget_pickup()
        PacketLink.destroy(self)
        self.end_access()


@cython.final
cdef class FabricAccess(Operation):
    cdef Pollable source(self):
        return self.link

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        aio_transfer_stop(&self.link.flow, &self.link.flow.access)
        self.settle(CANCELLED, None)
        self.link.end_access()
        return True


@cython.final
@cython.no_gc_clear
cdef class Exposure:
    """A region's registration. It holds the memory, and so cannot outlive it."""

    def __cinit__(self, FabricPort port not None, RegionView view not None):
        self.port, self.view, self.process = port, view, getpid()

    def __dealloc__(self):
        if self.registration.mr != NULL and self.process == getpid():
            aio_deregister(&self.registration)

    def register(self):
        """Returns the address and key that peers need, or None if they cannot have any."""
        cdef aio_span* span = &self.view.span
        cdef aio_extent extent
        if loan_behind(self.view.owner) != NULL:
            return None  # only the owner's worker can notice that a tensor has moved
        if span.nbytes and aio_expose(
            &self.port.port, &self.registration, span.base, span.nbytes, self.view.writable, &extent
        ):
            return extent.address, extent.key
        return None
