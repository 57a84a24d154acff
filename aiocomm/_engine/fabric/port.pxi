# Fits a worker's libfabric endpoint into its event loop.

cdef enum:
    FABRIC_TICK = 50 * MILLISECOND
    LONGEST_TRANSFER = 2 * MILLISECOND  # that is waited for awake, at a byte a nanosecond
    FIRST_LOOK = MILLISECOND
    RAREST_LOOK = 128 * MILLISECOND
    EMPTY_READS_WHEN_DRAINED = 3  # a provider may need several to come up with one completion
    MOST_READS_TO_DRAIN = 1024


@cython.final
cdef class Alarm:
    """A timer that is set often, and seldom needs to be moved."""

    def __cinit__(self, Scheduler scheduler):
        self.scheduler = scheduler

    cdef int ring_within(self, uint64_t delay, callback) except -1:
        cdef uint64_t now = aio_now()
        # One that is overdue may have been dropped by asyncio, after a signal handler's exception.
        if self.timer is not None and now - FABRIC_TICK < self.due <= now + delay:
            return 0
        self.stop()
        if not self.scheduler.loop.is_closed():
            self.timer = self.scheduler.loop.call_later(delay / 1e9, callback)
            self.due = now + delay
        return 0

    cdef int stop(self) except -1:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        return 0


cdef class FabricPort(Pollable):
    """Writing to `doorbell` must make the loop call `wake`, and open the port if it is closed."""

    def __init__(self, Scheduler scheduler not None, LinkSet link_set not None, int doorbell):
        self.scheduler, self.link_set = scheduler, link_set
        self.refused, self.ticking = set(), set()
        self.next_look, self.next_tick = Alarm(scheduler), Alarm(scheduler)
        self.backoff = FIRST_LOOK
        aio_port_start(&self.port, doorbell, int.from_bytes(os.urandom(8)))

    def __dealloc__(self):
        aio_port_end(&self.port)

    @property
    def is_open(self):
        return self.port.provider.endpoint != NULL

    def open(self, opened):
        """Take over the provider's objects. Returns false if the receives cannot be posted."""
        cdef size_t fabric, domain, addresses, queue, endpoint, events
        fabric, domain, addresses, queue, endpoint, events = opened.objects
        terms, self.address = opened.terms, opened.address
        cdef aio_provider provider = aio_provider(
            fabric=<void*>fabric, domain=<void*>domain, addresses=<void*>addresses,
            queue=<void*>queue, endpoint=<void*>endpoint, events=<void*>events,
            repeats_errors=terms.repeats_errors, identity=hash(opened.address) | 1,
            mr_mode=terms.mr_mode, key_mask=terms.key_mask,
            write_flags=OFI_DELIVERY_COMPLETE if terms.writes_need_delivery else 0,
            inject_size=terms.inject_size, packet_size=terms.packet_size, receives=terms.receives,
            sends_by_itself=terms.is_hardware,
            tcp_watcher=(terms.is_tcp and opened.wait_descriptor) or -1,
            tcp_address=self.address, tcp_address_size=len(self.address),
        )
        self.has_descriptor = opened.wait_descriptor is not None
        return aio_port_open(&self.port, &provider)

    def close(self):
        """Close the provider's objects. The links go on through TCP."""
        aio_port_close(&self.port)

    def end(self):
        """Free everything. Every link must have been destroyed."""
        self.next_look.stop()
        self.next_tick.stop()
        aio_port_end(&self.port)

    def insert(self, bytes address not None):
        """Returns the number by which the provider knows that peer, or None."""
        cdef uint64_t peer
        return peer if aio_port_insert(&self.port, address, &peer) else None

    def trade_greetings(self, uint64_t place, FabricPort other not None, uint64_t place_there):
        """Have two ports of this process make their first sends, before either sees the other's."""
        if self.is_open and other.is_open:
            aio_port_greet(&self.port, place)
            aio_port_greet(&other.port, place_there)

    cdef int add(self, aio_flow* flow) except -1:
        if not aio_port_add(&self.port, flow, int.from_bytes(os.urandom(8))):
            raise MemoryError()
        self.link_count += 1
        return 0

    cdef int remove(self, Link link, aio_flow* flow) except -1:
        aio_port_remove(flow)
        self.link_count -= 1
        self.refused.discard(link)
        self.ticking.discard(link)
        if self.spinner is link:
            self.spinner = None
        return 0

    # Polling.

    cdef inline void set_spinner(self, Link link) noexcept:
        self.spinner = link

    cdef inline void note_activity(self) noexcept:
        self.heard_at = self.scheduler.recent_time()
        self.backoff = FIRST_LOOK

    cdef inline void expect_transfer(self, uint64_t size) noexcept:
        """Bytes that move have no completion until the last, so stay awake for about their time."""
        if self.scheduler.patience.limit and not self.scheduler.crowded:
            self.busy_until = self.scheduler.recent_time() + min(size, <uint64_t>LONGEST_TRANSFER)

    cdef bint has_news(self) noexcept:
        return self.spinner is None or not self.spinner.active or self.spinner.broken

    cdef int poll(self) except -1:
        return self.progress() > 0

    @cython.final
    cdef int progress(self) except -1:
        """Read some completions, and have the links that they concern polled. Returns how many."""
        cdef int count = aio_port_progress(&self.port)
        cdef aio_flow* flow
        if count:
            self.note_activity()
        if self.scheduler.has_left_loop:
            return count
        if count or not self.active:  # reading undoes what `arm` has arranged
            self.scheduler.activate(self)
        while True:
            flow = aio_port_take_news(&self.port)
            if flow == NULL:
                return count
            if (<Link>flow.owner).sink is not None:
                self.scheduler.activate(<Link>flow.owner)

    cdef int drain(self) except -1:
        """Take all that the fabric has brought, before acting on what TCP has."""
        cdef int empty_reads = 0
        for _ in range(MOST_READS_TO_DRAIN):
            empty_reads = 0 if self.progress() else empty_reads + 1
            if empty_reads == EMPTY_READS_WHEN_DRAINED:
                break
        return 0

    # Sleeping.

    cdef bint arm(self) except -1:
        if self.port.provider.endpoint == NULL:
            return True
        if aio_now() < self.busy_until:
            yield_to_other_processes()
            return False
        if self.has_descriptor:
            if not aio_port_may_sleep(&self.port):
                return False
        elif aio_now() - self.heard_at < STAYS_AWAKE:
            yield_to_other_processes()
            return False
        if self.refused or (self.link_count and not self.has_descriptor):
            self.next_look.ring_within(self.backoff, self.look)
        return True

    cdef int retry_later(self, Link link) except -1:
        """The provider had no room for the link, and nothing will say when it has."""
        self.refused.add(link)
        return self.next_look.ring_within(self.backoff, self.look)

    @critical
    def look(self):
        self.next_look.stop()
        if self.scheduler.forked:
            return
        self.backoff = min(2 * self.backoff, <uint64_t>RAREST_LOOK)
        while self.refused:
            self.scheduler.activate(<Link>self.refused.pop())
        if not self.active:
            self.scheduler.activate(self)

    def on_readable(self):
        # The descriptor stays readable until `arm`, so it says nothing while the port is active.
        if not self.active:
            self.wake()

    def wake(self):
        if not self.scheduler.forked:
            self.scheduler.wake(self)

    # What is seen to now and then, for as long as a link has anything open.

    cdef int keep_ticking(self, Link link) except -1:
        self.ticking.add(link)
        return self.next_tick.ring_within(FABRIC_TICK, self.tick)

    @critical
    def tick(self):
        self.next_tick.stop()
        if self.scheduler.forked:
            return
        self.next_tick.ring_within(FABRIC_TICK, self.tick)
        self.drain()
        self.ticking.difference_update([link for link in list(self.ticking) if not link.tick()])
        if not self.ticking:
            self.next_tick.stop()
            self.link_set.trimmer.add(self)

    cdef bint trim(self) except -1:
        if not self.ticking:
            aio_pools_trim(&self.port)
        return True
