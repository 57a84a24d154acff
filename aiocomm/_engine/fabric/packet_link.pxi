# A link's frames as packets on a fabric, with a detour through TCP for when they do not get there.
#
# A detour begins after an error of the provider, when either side's port has been closed, or when
# the peer is slow to acknowledge. It ends once a probe has crossed the fabric. A closing link takes
# it too, since only the kernel goes on sending for a process that has exited.

cdef enum:
    QUIET_TICKS_BEFORE_DETOUR = 3
    MOST_MISSED_PROBES = 200
    MOST_QUEUED_ANSWERS = 65536


cdef class PacketLink(AccompaniedLink):
    """A subclass provides `catch_up`, `on_peer_moved` and `on_fabric_lost`."""

    def __init__(self, FabricPort port not None, size_t segment_size, bint in_process):
        Link.__init__(self, "ofi", segment_size)
        self.in_process = in_process
        self.port = port
        self.flow.owner = <void*>self
        self.flow.socket = -1
        self.flow.probe = 1
        port.add(&self.flow)

    # During the handshake.

    @property
    def token(self):
        return self.flow.token

    def agree(self, uint64_t peer_token, size_t packet_size):
        self.flow.peer_token = peer_token
        self.packet_room = packet_size - sizeof(aio_prefix)
        self.max_whole_frame = min(self.segment_size, self.packet_room - sizeof(Header))
        self.max_data_frame = self.max_whole_frame

    def set_peer(self, bytes address not None, find_peer):
        """`find_peer` gives the place of an address in the port's table."""
        self.flow.knows_peer = False
        self.flow.neighbour = hash(address) | 1 if self.in_process else 0
        if self.can_reach_peer():
            self.flow.peer = find_peer(address)
            # Other threads may have closed either port meanwhile.
            self.flow.knows_peer = self.can_reach_peer() and self.flow.port.provider.endpoint

    cdef bint can_reach_peer(self) noexcept:
        return not self.in_process or aio_is_open_here(self.flow.neighbour)

    @critical
    def probe(self, bint speaks_first):
        """Try to send the peer a probe. Returns whether one has come from it."""
        self.port.drain()
        # If both began, a provider that makes connections would make two, and have to drop one.
        if speaks_first or self.flow.peers_probe:
            aio_flow_acknowledge(&self.flow)
            self.port.drain()
        return self.flow.peers_probe != 0

    def accompany_with(self, SocketLink link not None):
        self.companion = Companion(link, self)
        self.flow.socket = link.descriptor
        self.is_reachable = True

    cdef int on_bound(self) except -1:
        self.companion.link.bind(self.link_set, self.companion, None)
        self.flow.needs_poll = True
        self.catch_up()
        return self.scheduler.activate(self)

    # Sending.

    cdef inline bint is_holding(self) noexcept:
        """Whether some frame would get no further if the loop stopped now."""
        if self.flow.unsent != NULL:
            return True
        if self.flow.is_detoured:
            return not self.companion.is_clear()
        return self.flow.sends_awaited and not self.port.port.provider.sends_by_itself

    cdef inline bint has_room(self) noexcept:
        if self.flow.unsent != NULL or self.end_cause is not None:
            return False
        if self.lender is not None and not self.has_pickup_out():
            return False  # only one send at a time can wait for its last frame to leave
        if self.flow.is_detoured:
            return self.companion.is_clear()
        return aio_flow_has_window(&self.flow)

    cdef bint takes_at_once(self, uint64_t size) noexcept:
        return size <= MAX_DATA_FRAME and self.has_room()

    cdef bint open_with(self, Header* header, const void* payload) noexcept:
        if self.opening_size or self.packet_room < 2 * MAX_OPENING or not self.has_room():
            return False
        memcpy(self.opening, header, sizeof(Header))
        memcpy(self.opening + sizeof(Header), payload, header.length)
        self.opening_size = sizeof(Header) + header.length
        return True

    cdef aio_packet* new_packet(self, Header* header) except NULL:
        """The caller fills in the payload, which is the packet's last `header.length` bytes."""
        cdef size_t size = self.opening_size + sizeof(Header) + header.length
        cdef aio_packet* packet = aio_flow_new_packet(&self.flow, size)
        if packet == NULL:
            raise MemoryError()
        if self.opening_size:
            memcpy(packet.frames, self.opening, self.opening_size)
        memcpy(packet.frames + self.opening_size, header, sizeof(Header))
        self.opening_size = 0
        return packet

    cdef int send_opening(self) except -1:
        """Nothing follows it after all."""
        cdef Header nudge = make_header(AIO_NUDGE, 0, 0)
        if self.opening_size:
            aio_flow_send(&self.flow, self.new_packet(&nudge))
            self.after_sending()
        return 0

    cdef int put(self, Header* header, aio_cursor* payload) except -1:
        if not self.opening_size and not self.has_room():
            self.port.progress()
            if not self.has_room():
                return NO_RESOURCE
        cdef const aio_span* last
        cdef bint more_follows = False
        if header.kind == FRAME_DATA:
            header.length = min(
                <size_t>header.length, self.packet_room - self.opening_size - sizeof(Header)
            )
            last = &payload.spans[payload.count - 1]
            more_follows = payload.offset + header.length < last.start + last.nbytes
        cdef aio_packet* packet = self.new_packet(header)
        aio_gather(payload, <char*>&packet.prefix + packet.length - header.length, header.length)
        aio_flow_send(&self.flow, packet)
        self.staging_copies += header.length > 0
        self.after_sending()
        if more_follows or not self.is_holding():
            return OK
        self.port.progress()
        if not self.is_holding() or self.lender is not None or header.length == 0:
            return OK
        self.scheduler.activate(self)
        return IN_PROGRESS

    cdef int after_sending(self) except -1:
        if self.flow.is_detoured:
            self.send_on_detour()
        if self.scheduler.has_left_loop:
            return 0
        if self.flow.has_spoken:
            self.flow.has_spoken = False
            self.scheduler.activate(self.port)
            self.ring_bell()
        if self.flow.was_refused:
            self.port.retry_later(self)
        if self.flow.unacknowledged.count:
            self.ensure_ticking()
        return 0

    cdef int ring_bell(self) except -1:
        """Wake a peer that has no descriptor to wait on, unless it must still be awake."""
        if self.port.has_descriptor:
            return 0
        cdef uint64_t silence = self.scheduler.recent_time() - self.spoke_at
        self.spoke_at += silence
        if silence > STAYS_AWAKE // 2 and self.companion.is_clear():
            self.companion.send(FRAME_BELL, 0, b"")
        return 0

    cdef int wait_for_room(self) except -1:
        cdef bint used = self.used
        self.flow.needs_poll |= self.flow.is_detoured and not self.is_holding()
        self.scheduler.activate(self)
        self.used = used  # finding no room is not progress
        return 0

    # The detour.

    cdef int send_on_detour(self) except -1:
        cdef aio_packet* packet
        while self.flow.unacknowledged.count:
            packet = self.flow.unacknowledged.first
            copy = PyBytes_FromStringAndSize(<char*>&packet.prefix, packet.length)
            aio_flow_forget_oldest(&self.flow)
            self.detoured_packets += 1
            self.companion.send(FRAME_PACKET, 0, copy)
        if not self.is_probing:
            self.is_probing = True
            self.flow.probe += 1
            self.missed_probes = 0
            self.ping()
        return 0

    cdef int ping(self) except -1:
        """The answer comes when the peer's loop runs, and says whether a probe has got there."""
        if self.awaits_pong or self.is_closing or not self.flow.knows_peer:
            return 0
        self.awaits_pong = self.flow.owes_probe = True
        aio_flow_transmit(&self.flow)
        self.ensure_ticking()
        return self.companion.send(FRAME_PING, 0, b"")

    cdef int on_pong(self, uint32_t probe) except -1:
        self.awaits_pong = False
        if not self.flow.is_detoured or self.is_closing or not self.flow.knows_peer:
            return 0
        self.send_on_detour()
        if probe == self.flow.probe and self.flow.knows_peer:  # a finalizer may have run
            self.flow.is_detoured = self.is_probing = False
            self.is_reachable = self.flow.needs_poll = True
        else:
            self.missed_probes += 1
        if self.missed_probes == MOST_MISSED_PROBES:
            self.flow.knows_peer = self.is_reachable = False
            self.stop_transfers()
            self.on_fabric_lost()
        return self.ensure_ticking()

    cdef int lose_track(self) except -1:
        """One side has a new endpoint, and what was under way to or from the old one is lost."""
        aio_flow_detour(&self.flow)
        self.is_reachable = self.is_probing = False
        return self.after_sending()

    @critical
    def announce(self, bytes address):
        """Tell the peer where the port is, now that it has been opened again."""
        if not self.broken:
            self.companion.send(FRAME_MOVED, 0, address)
            self.lose_track()

    cdef int on_companion_frame(self, Header* header, const char* payload) except -1:
        if self.broken:
            return 0
        self.scheduler.activate(self)
        cdef size_t frame_bytes = header.length - sizeof(aio_prefix)
        if header.kind == FRAME_PACKET and 0 < frame_bytes <= self.packet_room:
            aio_flow_accept_copy(&self.flow, payload, header.length)
            self.scheduler.pause_reading()  # so that the inbox is emptied as fast as it is filled
        elif header.kind == FRAME_BELL:
            self.port.note_activity()
            self.port.progress()
        elif header.kind == FRAME_PING:
            self.port.drain()
            if self.companion.link.pending.size > MOST_QUEUED_ANSWERS:
                self.fail(self.sink.protocol_error("ping after ping without reading the answers"))
            # A side that cannot acknowledge on the fabric must keep the peer off it too.
            self.companion.send(FRAME_PONG, self.flow.peers_probe * self.flow.knows_peer, b"")
        elif header.kind == FRAME_PONG:
            self.on_pong(header.number)
        elif header.kind == FRAME_MOVED:
            self.port.drain()
            self.stop_transfers()
            self.on_peer_moved(payload[:header.length])
            self.lose_track()
        else:
            self.fail(self.sink.protocol_error("a frame that has no place beside a fabric"))
        return 0

    cdef inline int ensure_ticking(self) except -1:
        if not self.is_ticking:
            self.is_ticking = True
            self.port.keep_ticking(self)
        return 0

    def tick(self):
        """Returns whether it needs another."""
        cdef uint32_t oldest = 0
        if self.broken:
            return False
        if self.flow.weight_delivered:
            aio_flow_acknowledge(&self.flow)
        # If the provider has had no room for these, the peer's detour or our next ping makes up.
        self.flow.weight_delivered = self.flow.owes_probe = 0
        if self.flow.unacknowledged.count:
            oldest = self.flow.unacknowledged.first.prefix.number
        self.quiet_ticks = self.quiet_ticks + 1 if oldest and oldest == self.oldest_at_tick else 0
        self.oldest_at_tick = oldest
        if self.quiet_ticks >= QUIET_TICKS_BEFORE_DETOUR:
            aio_flow_detour(&self.flow)
        cdef bint is_transferring = self.watch_transfers()
        self.after_sending()
        if self.flow.is_detoured:
            self.ping()
        if self.flow.needs_poll:
            self.scheduler.activate(self)
        self.is_ticking = is_transferring or self.flow.unacknowledged.count or self.flow.owes_probe
        return self.is_ticking

    # Polling.

    cdef void before_spin(self) noexcept:
        if not self.broken:
            self.port.set_spinner(self)

    cdef bint has_work(self) noexcept:
        return not self.broken and (
            self.flow.needs_poll
            or (self.flow.inbox.count and self.may_deliver())
            or (self.pending.size and self.has_room())
        )

    cdef bint has_news(self) noexcept:
        return self.has_work() or (
            not self.broken and (self.port.spinner is self or self.flow.was_refused)
        )

    cdef bint arm(self) except -1:
        return not self.has_work()

    cdef int poll(self) except -1:
        cdef Outgoing lender
        if self.broken:
            return False
        if not (self.flow.inbox.count and self.may_deliver()):
            self.port.progress()
        self.flow.needs_poll = False
        if self.flow.is_out_of_memory:
            self.fail(MemoryError())
            return True
        cdef bint progressed = self.deliver_frames()
        if self.broken:
            return True
        progressed |= self.see_to_transfers()
        progressed |= aio_flow_transmit(&self.flow)
        self.after_sending()
        if self.lender is not None and not (self.has_pickup_out() or self.is_holding()):
            lender, self.lender = self.lender, None
            lender.frame_left()
            progressed = True
        if self.pending.size and self.has_room():
            progressed |= self.drain()
        if self.end_cause is not None and self.flow.inbox.count == 0:
            self.fail(self.end_cause)
            return True
        if self.on_flushed is not None and self.pending.size == 0 and self.lender is None:
            self.flush_companion()
        return progressed

    cdef bint deliver_frames(self) except -1:
        cdef aio_packet* packet
        cdef Header header
        cdef size_t left
        cdef bint progressed = False
        while self.flow.inbox.count and self.may_deliver():
            progressed = True
            packet = self.flow.inbox.first
            left = packet.length - sizeof(aio_prefix) - self.read_offset
            if left >= sizeof(Header):
                memcpy(&header, packet.frames + self.read_offset, sizeof(Header))
            if left < sizeof(Header) or (
                header.length > min(left - sizeof(Header), self.segment_size)
            ):
                self.fail(self.sink.protocol_error("a malformed packet"))
                break
            self.read_offset += sizeof(Header) + header.length
            self.hand_over(&header, packet.frames + self.read_offset - header.length)
            if self.broken:
                break
            if left == sizeof(Header) + header.length:
                self.read_offset = 0
                aio_flow_delivered(&self.flow)
                self.ensure_ticking()
            if self.scheduler.spend(EFFORT_OF_FRAME + header.length) or (
                self.scheduler.reading_paused
            ):
                break
        return progressed

    # What a subclass adds, to move bytes without packets.

    cdef bint may_deliver(self) noexcept:
        return True

    cdef int hand_over(self, Header* header, const char* payload) except -1:
        raise NotImplementedError

    cdef bint see_to_transfers(self) except -1:
        raise NotImplementedError

    cdef bint watch_transfers(self) except -1:
        """It is called at each tick, and returns whether it needs another."""
        raise NotImplementedError

    cdef void stop_transfers(self) noexcept:
        pass

    # Ending.

    cdef int on_companion_failure(self, cause) except -1:
        if self.broken:
            return 0
        self.port.drain()
        self.stop_transfers()
        self.end_cause = cause
        self.flow.needs_poll = True
        return self.scheduler.activate(self)

    def holds_nothing(self):
        return (
            self.flow.unacknowledged.count == 0 and self.lender is None
            and self.companion.link.flushed()
        )

    @critical
    def flush(self, on_done):
        if not self.broken:
            self.is_closing = True
            aio_flow_detour(&self.flow)
            self.after_sending()
            self.scheduler.activate(self)
        return Link.flush(self, on_done)

    def flush_companion(self):
        cdef Link link = self.companion.link
        if link.on_flushed is None and link.flush(self.on_companion_flushed) == OK:
            self.complete_flush()

    def on_companion_flushed(self):
        self.complete_flush()

    @critical
    def destroy(self):
        self.broken = True
        if self.flow.port != NULL:
            self.stop_transfers()
            self.port.remove(self, &self.flow)
        self.lender = None
        Link.destroy(self)
        if self.companion is not None:
            self.companion.destroy()
