# A link over two rings in shared memory. A socket beside them wakes a sleeping peer, and the end
# of that socket shows that the peer has died.

cdef enum:
    MIN_BULK_SIZE = 2 * MiB
    IDLE_BULK_BYTES = 128 * KiB  # what an idle ring may keep; a reader may not report half of it
    FRAMES_OF_A_STREAM = 32
    HEAD_START = 2 * MICROSECOND
    PICKUP_TICK = 2 * MILLISECOND


cdef size_t bulk_size_for(size_t segment_size) noexcept:
    cdef size_t size = MIN_BULK_SIZE
    while size < 4 * segment_size:
        size *= 2
    return size


def ring_memory_size(size_t segment_size):
    """The bytes of shared memory that a RingLink needs."""
    return 2 * aio_ring_size(bulk_size_for(segment_size))


cdef class RingLink(Link):
    """`side` is 0 at one end and 1 at the other. Without a doorbell, it talks to itself.

    A subclass provides `attach` and `take_attachments`, and with a doorbell, `read_doorbell`.
    """

    def __init__(self, MemoryMap memory not None, size_t segment_size, int side, doorbell,
                 int peer_process):
        cdef size_t bulk_size = bulk_size_for(segment_size)
        cdef size_t ring_size = aio_ring_size(bulk_size)
        cdef int peer_side = side if doorbell is None else 1 - side
        if memory.size != 2 * ring_size:
            raise ValueError("the shared memory has the wrong size")
        Link.__init__(self, "self" if doorbell is None else "shm", segment_size)
        self.memory = memory
        self.doorbell = doorbell
        self.descriptor = -1 if doorbell is None else doorbell.fileno()
        self.in_process = peer_process == getpid()
        self.outgoing_pickup = OutgoingPickup()
        self.incoming_pickup = IncomingPickup(peer_process)
        self.takes_attachments = True
        self.trim_after = IDLE_BULK_BYTES
        aio_ring_open(&self.outgoing, memory.data + side * ring_size, bulk_size)
        aio_ring_open(&self.incoming, memory.data + peer_side * ring_size, bulk_size)

    cdef int on_bound(self) except -1:
        if self.doorbell is not None:
            self.scheduler.loop.add_reader(self.descriptor, self.on_doorbell)
        return self.scheduler.activate(self)

    def __del__(self):
        # An interpreter that exits with the loop still open is about to free the extent's memory.
        if self.lender is not None:
            self.withdraw_pickup()

    def destroy(self):
        self.withdraw_pickup()
        if self.pickup_timer is not None:
            self.pickup_timer.cancel()
            self.pickup_timer = None
        if self.doorbell is not None:
            if self.scheduler is not None:
                self.scheduler.loop.remove_reader(self.descriptor)
            self.doorbell.close()
            self.doorbell = None
        Link.destroy(self)
        self.memory = None

    @critical
    def on_doorbell(self):
        if self.scheduler.forked:
            return
        if not self.read_doorbell():
            self.peer_gone = True
            self.scheduler.loop.remove_reader(self.descriptor)
        self.scheduler.wake(self)

    cdef int ring(self) except -1:
        if self.doorbell is None:
            return self.scheduler.activate(self)
        # Errors need no handling: a full socket has woken the peer, and reading finds a closed one.
        socket_send(self.descriptor, b"!", 1)
        return 0

    cdef int put(self, Header* header, aio_cursor* payload) except -1:
        cdef size_t length = header.length
        if not aio_ring_has_room(&self.outgoing, length):
            self.wanted = length
            return NO_RESOURCE
        aio_gather_for_peer(&self.gauge, payload, aio_ring_payload(&self.outgoing, length), length)
        if aio_ring_publish(&self.outgoing, header, length):
            self.ring()
        self.unanswered = 0
        if self.outgoing.bulk_position > self.trim_after:
            self.trim_after = UINT64_MAX
            self.link_set.trimmer.add(self)
        return OK

    cdef bint trim(self) except -1:
        """Free the pages that the reader is done with, unless they are being used again soon."""
        cdef uint64_t position = self.outgoing.bulk_position, size = self.outgoing.bulk_size
        cdef uint64_t written = position - self.position_at_trim, start = position % size, in_use
        self.position_at_trim = position
        if self.broken:
            return True
        if written > IDLE_BULK_BYTES:
            return False
        in_use = aio_ring_bulk_in_use(&self.outgoing)
        if in_use > IDLE_BULK_BYTES:
            return False
        # The free part starts at the writer's position, and may wrap.
        self.memory.discard(self.outgoing.bulk + start, size - max(start, in_use))
        if start > in_use:
            self.memory.discard(self.outgoing.bulk, start - in_use)
        self.trim_after = position + IDLE_BULK_BYTES
        return True

    cdef bint takes_at_once(self, uint64_t size) noexcept:
        return size <= MAX_DATA_FRAME and aio_ring_has_room(&self.outgoing, size)

    cdef int wait_for_room(self) except -1:
        cdef bint used = self.used
        self.scheduler.activate(self)
        # Finding no room is not progress, or a link with a stalled reader would never sleep.
        self.used = used
        return 0

    cdef void before_spin(self) noexcept:
        # Polling the cache line that is being written slows the writer several times over. So when
        # the peer is sending a stream, give it a head start.
        cdef uint64_t until
        if self.unanswered >= FRAMES_OF_A_STREAM and not self.scheduler.crowded:
            until = aio_now() + HEAD_START
            while aio_now() < until:
                aio_relax()

    cdef bint has_news(self) noexcept:
        if self.broken:
            return False
        if aio_ring_readable(&self.incoming):
            return True
        return (
            self.pending.size or self.peer_gone or self.outgoing_pickup.is_over()
            or self.has_pickup_due()
        )

    cdef int poll(self) except -1:
        cdef Header header
        cdef bint progressed = False
        cdef const char* payload
        cdef Scheduler scheduler = self.scheduler
        while not self.broken and aio_ring_readable(&self.incoming):
            if self.outgoing_pickup.is_over():
                break  # this frame may say that the peer has closed, having read all of it
            progressed = True
            self.unanswered += 1
            if self.unanswered >= FRAMES_OF_A_STREAM:
                aio_ring_read_ahead(&self.incoming)
            aio_ring_header(&self.incoming, &header)
            if header.length > self.segment_size:
                self.fail(self.sink.protocol_error("a frame that is too long"))
                return True
            payload = aio_ring_payload(&self.incoming, header.length)
            if header.kind == FRAME_PICKUP:
                self.on_pickup_frame(&header, payload)
            else:
                self.sink.on_frame(&header, payload)
            if self.broken:
                return True
            if aio_ring_consume(&self.incoming, header.length):
                self.ring()
            if scheduler.spend(EFFORT_OF_FRAME + header.length) or scheduler.reading_paused:
                break
        if self.broken:
            return False
        if self.outgoing_pickup.is_over():
            self.end_pickup()
            return True
        # Not after frames: the caller may have polled only for credit, with a pickup of its own.
        if self.incoming_pickup.rest.length and not progressed:
            progressed = self.pick_up()
            if self.broken:
                return True
        if self.pending.size and not self.awaits_socket:
            self.wanted = 0  # draining may stop for lack of time, with room for what is next
            progressed |= self.drain()
        if self.peer_gone and not aio_ring_readable(&self.incoming):
            self.fail(peer_ended())
            return True
        return progressed

    cdef bint arm(self) except -1:
        if self.broken:
            return True
        if (
            not self.peer_gone
            and not self.has_pickup_due()
            and aio_ring_reader_sleep(&self.incoming)
            and (
                self.pending.size == 0
                or self.awaits_socket
                or aio_ring_writer_sleep(&self.outgoing, self.wanted)
            )
        ):
            if self.lender is not None:
                aio_ring_writer_sleep(&self.outgoing, 0)
            if not self.outgoing_pickup.is_over():
                return True
        self.disarm()
        return False

    cdef void disarm(self) noexcept:
        if not self.broken:
            aio_ring_reader_wake(&self.incoming)
            aio_ring_writer_wake(&self.outgoing)

    # Leaving bytes for the peer to pick up.

    cdef bint leave_for_pickup(self, Outgoing lender, uint32_t number, aio_cursor* payload,
                               Meanwhile meanwhile) except -1:
        cdef OutgoingPickup outgoing = self.outgoing_pickup
        cdef const char* data = NULL
        cdef size_t length = aio_adjacent(payload, payload.offset, &data)
        cdef bint is_crowded = self.scheduler.crowded, is_exchange = meanwhile == RECEIVES_AS_MUCH
        if self.lender is not None or self.in_process or self.scheduler.has_left_loop:
            return False
        # The ring's two copies run side by side, so one copy wins only if no core would be idle.
        if is_exchange:
            if not outgoing.wins_in_exchange(length, is_crowded, &self.gauge):
                return False
        elif not (is_crowded or meanwhile == SERVES_OTHERS) or length <= self.outgoing.bulk_size:
            return False  # and if the ring takes it all, it need not wait for the peer's loop
        if outgoing.is_forbidden or not aio_ring_has_room(&self.outgoing, sizeof(Extent)):
            return False
        if is_exchange:
            self.start_pickup_timer()
        self.scheduler.activate(self)
        outgoing.open(aio_ring_pickup(&self.outgoing), data, length, is_exchange)
        self.borrow_from(lender)
        cdef Header header = Header(
            kind=FRAME_PICKUP, flags=FLAG_ONLY_IF_MATCHED if is_exchange else 0, format=0,
            length=sizeof(Extent), context=0, number=number, tag=outgoing.mark,
        )
        memcpy(aio_ring_payload(&self.outgoing, sizeof(Extent)), &outgoing.extent, sizeof(Extent))
        if aio_ring_publish(&self.outgoing, &header, sizeof(Extent)):
            self.ring()
        self.unanswered = 0
        return True

    cdef bint has_pickup_out(self) noexcept:
        return self.outgoing_pickup.is_open

    cdef size_t withdraw_pickup(self) noexcept:
        if self.lender is None or self.scheduler.forked:
            return 0
        self.lender = None
        return self.outgoing_pickup.close()

    cdef int stop_borrowing(self) except -1:
        self.withdraw_pickup()
        return 0

    cdef int end_pickup(self) except -1:
        cdef Outgoing lender = self.lender
        return 0 if lender is None else lender.picked_up(self.withdraw_pickup())

    cdef int start_pickup_timer(self) except -1:
        # One timer serves all the pickups of a tick, since setting one costs microseconds.
        cdef uint64_t now = aio_now()
        if self.pickup_timer is not None:
            # An exception from a signal handler can make asyncio drop it as it is about to run.
            if now - self.pickup_timer_started < 2 * PICKUP_TICK:
                return 0
            self.pickup_timer.cancel()
        self.pickup_timer_started = now
        self.pickup_timer = self.scheduler.loop.call_later(PICKUP_TICK / 1e9, self.on_pickup_tick)
        return 0

    @critical
    def on_pickup_tick(self):
        """An exchange must not wait for the peer's loop or its receive, if the ring would not."""
        self.pickup_timer = None
        if self.lender is None or self.broken or self.scheduler.forked:
            return
        if self.outgoing_pickup.outlasts_tick():
            self.start_pickup_timer()
        elif self.outgoing_pickup.is_timed:
            self.scheduler.reap()
            self.end_pickup()

    # Picking up what the peer has left.

    cdef int on_pickup_frame(self, Header* header, const char* payload) except -1:
        if header.length != sizeof(Extent):
            self.fail(self.sink.protocol_error("a malformed pickup"))
        else:
            self.incoming_pickup.expect(aio_ring_pickup(&self.incoming), header, payload)
        return 0

    @cython.final
    cdef inline bint has_pickup_due(self) noexcept:
        return self.incoming_pickup.rest.length != 0 and self.incoming_pickup.is_due(
            self.sink.destination_of(self.incoming_pickup.number)
        )

    cdef bint pick_up(self) except -1:
        """Read one slice, so that no link's frames wait for longer. Returns whether it tried."""
        cdef IncomingPickup incoming = self.incoming_pickup
        cdef Destination destination = self.sink.destination_of(incoming.number)
        if not incoming.is_due(destination):
            return False
        cdef size_t count = incoming.read_slice(destination)
        if incoming.rest.length == 0 and aio_ring_must_wake_writer(&self.incoming):
            self.ring()
        if count:
            destination.landed(count)
        self.scheduler.spend(EFFORT_OF_SYSTEM_CALL + count)
        return True
