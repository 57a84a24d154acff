# What every link does: it moves frames, and queues the operations that find no room.
#
# A link knows the layer above it only as a Sink, a Destination and Outgoing operations.


cdef object peer_ended():
    return ConnectionResetError("its process ended, or it aborted the connection")


cdef object interruption_by(error):
    return ConnectionAbortedError(f"this side was interrupted by {error!r} amid a frame")


cdef class Outgoing(Operation):
    """An operation that puts frames on a link, and can wait in its pending queue."""

    cdef int retry(self) except -1:
        """Put the next frame on the link. Answers OK, MORE or NO_RESOURCE."""
        raise NotImplementedError

    cdef int frame_left(self) except -1:
        """The link has finished with the frame that it answered IN_PROGRESS for."""
        return 0

    cdef int picked_up(self, size_t count) except -1:
        """The peer has read that much of what `leave_for_pickup` took, and will read no more."""
        raise NotImplementedError

    cdef bint can_be_purged(self) noexcept:
        """Whether it is the user's, and the peer knows nothing of it yet."""
        return False


@cython.no_gc
cdef class Destination(Entry):
    """Memory that the bytes of a transfer can be read straight into."""

    cdef inline void set_lent(self, bint is_lent) noexcept:
        self.is_lent = is_lent

    cdef char* landing(self, size_t length, bint engine_memory_only) noexcept:
        """Where the next `length` bytes may be written, or NULL if they must come as a frame."""
        return NULL

    cdef bint is_matched(self) noexcept:
        """Whether a receive is waiting for these bytes."""
        return False

    cdef int landed(self, size_t length) except -1:
        """That many bytes have been written where `landing` said."""
        raise NotImplementedError


cdef class Sink:
    """Takes what a link receives."""

    cdef int on_frame(self, Header* header, const char* payload) except -1:
        raise NotImplementedError

    cdef Destination destination_of(self, uint32_t number):
        """Where the FRAME_DATA of transfer `number` goes, or None."""
        raise NotImplementedError

    cdef int on_link_failure(self, cause) except -1:
        raise NotImplementedError

    cdef object protocol_error(self, str what):
        """The error for a peer that has sent `what`."""
        raise NotImplementedError


@cython.final
cdef class LinkSet:
    """A worker's links, and what they share."""

    def __cinit__(self, Scheduler scheduler):
        self.scheduler = scheduler
        self.members = set()
        self.trimmer = Trimmer(scheduler)

    cdef int open(self, options) except -1:
        self.frames = FramePool(options.segment_size, options.huge_pages)
        self.retries_before_queueing = options.rnr_retry
        return 0

    cdef int close(self) except -1:
        """Every link must have been destroyed."""
        self.trimmer.stop()
        return self.frames.release()

    cdef int poll_all(self) except -1:
        for link in list(self.members):
            self.scheduler.poll(<Link>link)
        return 0


cdef class Link(Pollable):
    """Moves frames, whole and in order, between two endpoints.

    A link written in Python overrides `send_frame`, `destroy` and, if it buffers, `holds_nothing`.
    From the loop, and never inside `send_frame`, it calls `deliver`, `resume` and `fail`.
    """

    def __cinit__(self):
        self.pending = Queue.__new__(Queue)
        self.early_calls = []

    def __init__(self, str transport, size_t segment_size):
        self.transport = transport
        self.segment_size = self.max_whole_frame = self.max_data_frame = segment_size
        self.max_pickup = PY_SSIZE_T_MAX
        self.in_process = True

    # What a transport provides.

    def send_frame(self, frame):
        """Take `frame` and answer OK, or answer NO_RESOURCE and call `resume` when there is room.

        An exception fails the link.
        """
        raise NotImplementedError

    def holds_nothing(self):
        """Whether the frames taken so far would reach the peer even if it were destroyed now.

        A link that answers no calls `resume` when that has changed.
        """
        return True

    def flush(self, on_done):
        """Answer OK if all frames have reached the peer, or IN_PROGRESS and call `on_done` then.

        NO_RESOURCE asks to be called again through `pending_add`. A hard error is raised.
        """
        if self.broken or self.flushed():
            return LinkStatus.OK
        self.on_flushed = on_done
        return LinkStatus.IN_PROGRESS

    cpdef int pending_add(self, Outgoing entry) except -1:
        """Queue `entry` until `resume` and answer OK, or answer BUSY to have it tried soon."""
        enter_section()
        try:
            self.pending.append(entry)
        finally:
            leave_section()
        return OK

    @critical
    def pending_purge(self, on_purge):
        """Hand each queued operation of the user's that has not started to `on_purge`."""
        for entry in self.pending.entries():
            if (<Outgoing>entry).can_be_purged():
                self.pending.remove(entry)
                on_purge(entry)

    @critical
    def destroy(self):
        """Release everything at once. A flush in progress is cancelled."""
        self.broken = True
        self.sink = None
        self.early_calls.clear()
        if self.scheduler is not None:
            self.link_set.members.discard(self)
        while self.pending.size:
            self.pending.pop()
        self.complete_flush()

    def take_attachments(self, number):
        """The shared blocks that came beside transfer `number`. Only ring links carry any."""
        raise self.sink.protocol_error("a reference to memory that it does not share")

    # What a transport calls.

    @critical
    def deliver(self, frame):
        """Hand over a frame, as any bytes-like, that the peer's link was given."""
        cdef bytes data = frame if PyBytes_CheckExact(frame) else bytes(memoryview(frame))
        cdef size_t size = PyBytes_GET_SIZE(data)
        cdef Header header
        if self.broken or self.postpone(self.deliver, data) or self.scheduler.forked:
            return
        if size >= sizeof(Header):
            memcpy(&header, PyBytes_AS_STRING(data), sizeof(Header))
            if header.length == size - sizeof(Header) <= self.segment_size:
                self.scheduler.reap()
                self.sink.on_frame(&header, PyBytes_AS_STRING(data) + sizeof(Header))
                return
        self.fail(self.sink.protocol_error("a frame of the wrong length"))

    @critical
    def resume(self):
        """Try the pending queue again."""
        if self.scheduler is not None:
            if self.scheduler.forked:
                return
            self.scheduler.reap()
        self.drain()

    @critical
    def fail(self, error):
        """Say that no more frames will come or go. An OSError counts as the peer's failure."""
        if self.broken or self.postpone(self.fail, error):
            return
        self.broken = True
        if self.sink is not None:
            self.sink.on_link_failure(error)
        self.complete_flush()

    cdef bint postpone(self, method, argument) except -1:
        if self.scheduler is not None and not self.early_calls:
            return False
        self.early_calls.append((method, argument))
        return True

    @critical
    def _catch_up(self):
        calls, self.early_calls = self.early_calls, []
        for method, argument in calls:
            method(argument)

    # The compiled form of the same contract.

    cdef int bind(self, LinkSet link_set, Sink sink, Link previous) except -1:
        """Start to serve `sink`, with whatever was waiting on its `previous` link, if any."""
        if previous is not None:
            self.pending, previous.pending = previous.pending, self.pending
            self.staging_copies, self.retries = previous.staging_copies, previous.retries
            self.peer_picks_up = previous.peer_picks_up
            previous.sink = None
        self.sink = sink
        self.link_set = link_set
        self.scheduler = link_set.scheduler
        link_set.members.add(self)
        self.on_bound()
        return self.drain()

    cdef inline void mark_broken(self) noexcept:
        """Stop all traffic without telling the sink, which knows."""
        self.broken = True

    cdef int on_bound(self) except -1:
        if self.early_calls:
            self.scheduler.loop.call_soon(self._catch_up)
        return 0

    cdef int put(self, Header* header, aio_cursor* payload) except -1:
        """Send one frame. The link may shorten a FRAME_DATA, and says so in `header.length`.

        IN_PROGRESS means taken but not gone. The caller then calls `borrow_from`, and the link
        reads the payload until it calls `frame_left` or is told to `stop_borrowing`.
        """
        frame = PyBytes_FromStringAndSize(NULL, sizeof(Header) + header.length)
        memcpy(PyBytes_AS_STRING(frame), header, sizeof(Header))
        aio_gather(payload, PyBytes_AS_STRING(frame) + sizeof(Header), header.length)
        if self.write_failed:
            return NO_RESOURCE
        try:
            if self.send_frame(frame) != OK:
                return NO_RESOURCE
        except Exception as error:
            # The caller is halfway through an operation, so the failure is reported later.
            self.write_failed = True
            self.scheduler.loop.call_soon(self.fail, error)
            return NO_RESOURCE
        self.staging_copies += header.length > 0
        return OK

    cdef bint open_with(self, Header* header, const void* payload) noexcept:
        """Take a short frame to send along with the next, which the caller must `put` at once.

        It returns false, having done nothing, if that would save nothing or there is no room.
        """
        return False

    cdef int cork(self, bint is_corked) except -1:
        """While it is corked, frames may wait to leave together. The next poll uncorks it."""
        return 0

    cdef bint takes_at_once(self, uint64_t size) noexcept:
        """Whether `size` bytes in several frames are worth trying without waiting."""
        return False

    cdef inline void borrow_from(self, Outgoing lender) noexcept:
        self.lender = lender

    cdef int stop_borrowing(self) except -1:
        return 0

    cdef inline void allow_pickups(self, bint allowed) noexcept:
        self.peer_picks_up = allowed

    cdef bint leave_for_pickup(self, Outgoing lender, uint32_t number, aio_cursor* payload,
                               Meanwhile meanwhile) except -1:
        """Let the peer read the next bytes where they lie, if that is possible and faster.

        The link then calls `lender.picked_up`, unless the lender calls `withdraw_pickup` first.
        """
        return False

    cdef bint has_pickup_out(self) noexcept:
        return False

    cdef size_t withdraw_pickup(self) noexcept:
        """Returns how many bytes the peer had picked up."""
        return 0

    cdef int end_pickup(self) except -1:
        return 0

    cdef void stop_landing(self, bint keeps_bytes) noexcept:
        """Let go of the destination that is lent. It may be called from a finalizer."""

    cdef bint flushed(self) except -1:
        return self.pending.size == 0 and self.holds_nothing()

    cdef int wait_for_room(self) except -1:
        return 0

    # The pending queue.

    cdef inline int enqueue(self, Outgoing operation) except -1:
        """Queue `operation` without running anything. Follow it with `drain`."""
        return self.pending.append(operation)

    cdef int submit(self, Outgoing operation) except -1:
        """Run `operation` now if nothing is ahead of it, and queue what is left."""
        cdef int attempts = self.link_set.retries_before_queueing
        cdef int status = NO_RESOURCE
        if self.broken:
            return 0
        if self.pending.size == 0 and not self.resuming:
            status = operation.retry()
            while status == NO_RESOURCE and attempts > 0:
                attempts -= 1
                self.retries += 1
                status = operation.retry()
            if status == OK:
                return 0
        if self.pending_add(operation) == BUSY:
            # It must keep its place in the order all the same.
            self.pending.append(operation)
            self.scheduler.loop.call_soon(self.resume)
        elif status == MORE:
            self.drain()
        else:
            self.wait_for_room()
        return 0

    cdef int drain(self) except -1:
        """Run the queued operations, a frame of each at a time. Returns whether any got on."""
        cdef Outgoing operation
        cdef int status
        cdef bint progressed = False
        if self.resuming:
            return False
        self.resuming = True
        try:
            while self.pending.size and not self.broken:
                if progressed and self.scheduler is not None and self.scheduler.overdue:
                    self.loop_polls_it = False  # no event will come for the rest
                    self.scheduler.activate(self)
                    break
                operation = <Outgoing>self.pending.pop()
                status = NO_RESOURCE
                try:
                    status = operation.retry()
                finally:  # it goes back after an exception too, or it could never be failed
                    if status == NO_RESOURCE and operation.state == PENDING and (
                        operation.queue is None
                    ):
                        self.pending.insert_before(operation, self.pending.first)
                if status == NO_RESOURCE:
                    self.wait_for_room()
                    break
                progressed = True
                if status == MORE:
                    self.pending.append(operation)
        finally:
            self.resuming = False
        if self.on_flushed is not None and self.flushed():
            self.complete_flush()
        return progressed

    cdef int poll(self) except -1:
        return self.drain() if self.pending.size else 0

    cdef bint arm(self) except -1:
        # Only a drain that ran out of time, and not of room, has to go on by itself.
        return self.broken or self.pending.size == 0 or not self.scheduler.overdue

    cdef int break_off(self, error) except -1:
        self.fail(interruption_by(error))
        return 0

    cdef int complete_flush(self) except -1:
        on_flushed, self.on_flushed = self.on_flushed, None
        if on_flushed is not None:
            on_flushed()
        return 0


@cython.final
cdef class Retry(Outgoing):
    """A pending-queue entry that calls `attempt` until that stops answering NO_RESOURCE."""

    def __cinit__(self, attempt):
        self.attempt = attempt

    cdef int retry(self) except -1:
        return NO_RESOURCE if self.attempt() == NO_RESOURCE else OK
