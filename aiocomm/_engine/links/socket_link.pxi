# A link over a non-blocking stream socket.

cdef enum:
    WORTH_BORROWING = 4 * KiB  # less than this is cheaper to copy than to describe to the kernel

cdef double FIRST_LINGER = 0.001, LONGEST_LINGER = 0.05


cdef class SocketLink(Link):
    def __init__(self, str transport, socket, size_t segment_size, bint in_process):
        Link.__init__(self, transport, segment_size)
        self.in_process = in_process
        self.max_data_frame = max(segment_size, <size_t>MAX_DATA_FRAME)
        self.socket = socket
        self.descriptor = socket.fileno()

    cdef int on_bound(self) except -1:
        self.scheduler.loop.add_reader(self.descriptor, self.on_ready)
        return 0

    @critical
    def fail(self, error):
        self.stop_watching()
        Link.fail(self, error)

    def end_after_reading(self, error):
        """Fail with `error`, but only after handing over what has arrived."""
        self.end_cause = error
        socket_shut_down(self.descriptor)

    @critical
    def destroy(self):
        self.stop_watching()
        self.descriptor = -1
        self.socket.close()
        self.forget_unsent()
        self.inbox_start = self.inbox_end = 0
        self.return_inbox()
        Link.destroy(self)

    cdef int note_end(self, int code) except -1:
        # The kernel reports an error once, to whichever call comes first.
        error = OSError(code, os.strerror(code))
        if self.end_cause is None and not isinstance(error, ConnectionError):
            self.end_cause = error
        return 0

    cdef int stop_watching(self) except -1:
        if self.scheduler is not None and self.descriptor >= 0:
            self.scheduler.loop.remove_reader(self.descriptor)
            self.watch_room(False)
        if self.linger_timer is not None:
            self.linger_timer.cancel()
            self.linger_timer = None
        return 0

    def on_ready(self):
        if not self.scheduler.forked:
            self.signalled = True
            self.scheduler.wake(self)

    cdef int poll(self) except -1:
        if self.broken:
            return False
        self.cork(False)
        cdef bint progressed = self.read()
        if self.staged != NULL and not self.broken:
            progressed |= self.write_rest()
        if self.staged == NULL and not self.broken:
            if self.pending.size:
                progressed |= self.drain()
            if self.staged == NULL:
                self.watch_room(False)
        self.loop_polls_it = not self.has_work()
        return progressed

    cdef bint has_work(self) noexcept:
        """Whether something is left to do that the socket will not signal."""
        return not self.broken and (
            self.emptying
            or self.is_corked
            or self.has_frame()
            or (self.pending.size and self.staged == NULL and not self.write_failed)
        )

    cdef bint arm(self) except -1:
        self.emptying = self.signalled
        self.loop_polls_it = not self.has_work()
        return self.loop_polls_it

    # Writing.

    cdef bint open_with(self, Header* header, const void* payload) noexcept:
        if self.staged != NULL or self.write_failed or self.opening_size:
            return False
        memcpy(self.opening, header, sizeof(Header))
        memcpy(self.opening + sizeof(Header), payload, header.length)
        self.opening_size = sizeof(Header) + header.length
        return True

    cdef int cork(self, bint is_corked) except -1:
        # The kernel does the holding, so a blocked loop cannot hold a frame for long.
        if is_corked != self.is_corked:
            self.is_corked = is_corked
            socket_cork(self.descriptor, is_corked)
            if is_corked:
                self.loop_polls_it = False
                self.scheduler.activate(self)
        return 0

    cdef int put(self, Header* header, aio_cursor* payload) except -1:
        cdef const char* borrowed = NULL
        cdef size_t copied = header.length, last_start
        cdef size_t payload_start = self.opening_size + sizeof(Header)
        if self.staged != NULL or self.write_failed:
            return NO_RESOURCE
        if header.kind == FRAME_DATA:
            copied = self.shape_data_frame(header, payload, &borrowed)
        elif header.length >= WORTH_BORROWING:
            last_start = payload.spans[payload.count - 1].start
            if aio_adjacent(payload, last_start, &borrowed):
                copied = last_start
        self.staged = self.link_set.frames.take()
        if self.opening_size:
            memcpy(self.staged, self.opening, self.opening_size)
        memcpy(self.staged + self.opening_size, header, sizeof(Header))
        self.opening_size = 0
        aio_gather(payload, self.staged + payload_start, copied)
        self.staging_copies += copied > 0
        self.unsent[0] = iovec(self.staged, payload_start + copied)
        self.unsent[1] = iovec(<void*>borrowed, header.length - copied)
        self.write()
        if self.all_written():
            self.forget_unsent()
            return OK
        self.watch_room(not self.write_failed)
        return IN_PROGRESS

    cdef size_t shape_data_frame(self, Header* header, aio_cursor* payload,
                                 const char** borrowed) noexcept:
        """Shorten a FRAME_DATA to what one write can take. Returns how much must be copied."""
        cdef size_t last_start = payload.spans[payload.count - 1].start
        cdef size_t least = min(<size_t>header.length, self.segment_size), copied = 0, reach
        if payload.offset < last_start < payload.offset + least:
            copied = last_start - payload.offset  # such as the shape before an array
        reach = copied + aio_adjacent(payload, payload.offset + copied, borrowed)
        if reach < least:
            header.length = least
            return least
        header.length = min(<size_t>header.length, reach)
        return copied

    cdef bint takes_at_once(self, uint64_t size) noexcept:
        return size <= MAX_DATA_FRAME and self.staged == NULL

    cdef bint all_written(self) noexcept:
        return self.unsent[0].iov_len == 0 and self.unsent[1].iov_len == 0

    cdef bint write(self) except -1:
        cdef ssize_t count
        cdef size_t part
        cdef int index
        if self.unsent[1].iov_len == 0:
            count = socket_send(self.descriptor, self.unsent[0].iov_base, self.unsent[0].iov_len)
        else:
            count = socket_send_parts(self.descriptor, self.unsent, 2)
        if count < 0:
            self.note_write_error(errno)
            return False
        self.scheduler.spend(EFFORT_OF_SYSTEM_CALL)
        for index in range(2):
            part = min(<size_t>count, self.unsent[index].iov_len)
            self.unsent[index].iov_base = <char*>self.unsent[index].iov_base + part
            self.unsent[index].iov_len -= part
            count -= part
        return True

    cdef int note_write_error(self, int code) except -1:
        if code != EAGAIN and code != EINTR:
            # Reading goes on: it delivers what did arrive, and then reports the end.
            self.note_end(code)
            self.write_failed = True
            socket_shut_down(self.descriptor)
        return 0

    cdef bint write_rest(self) except -1:
        cdef Outgoing lender = self.lender
        if self.write_failed or not self.write():
            self.watch_room(not self.write_failed)
            return False
        if self.all_written():
            self.forget_unsent()
            if lender is not None:
                lender.frame_left()
        return True

    cdef int forget_unsent(self) except -1:
        if self.staged != NULL:
            self.link_set.frames.give_back(self.staged)
        self.staged = NULL
        self.lender = self.rescued = None
        return 0

    cdef int stop_borrowing(self) except -1:
        if self.rescued is None and not self.broken:
            self.rescued = PyBytes_FromStringAndSize(
                <char*>self.unsent[1].iov_base, self.unsent[1].iov_len
            )
            self.unsent[1].iov_base = PyBytes_AS_STRING(self.rescued)
        return 0

    cdef int watch_room(self, bint wanted) except -1:
        if wanted and not self.watching_room:
            self.scheduler.loop.add_writer(self.descriptor, self.on_ready)
        elif self.watching_room and not wanted:
            self.scheduler.loop.remove_writer(self.descriptor)
        self.watching_room = wanted
        return 0

    def holds_nothing(self):
        # Closing a socket that the peer then writes to resets it, and destroys what it still holds.
        return self.staged == NULL and not has_unacknowledged_bytes(self.descriptor)

    def flush(self, on_done):
        status = Link.flush(self, on_done)
        if status == LinkStatus.IN_PROGRESS:
            self.linger_timer = self.scheduler.loop.call_later(
                FIRST_LINGER, self.linger, FIRST_LINGER
            )
        return status

    @critical
    def linger(self, double delay):
        # The kernel has no event for "all acknowledged".
        if self.on_flushed is None or self.scheduler.forked:
            return
        if self.flushed():
            self.complete_flush()
        else:
            delay = min(2 * delay, LONGEST_LINGER)
            self.linger_timer = self.scheduler.loop.call_later(delay, self.linger, delay)

    # Reading.

    cdef bint read(self) except -1:
        cdef bint progressed = False, drained = False
        while not self.broken:
            if self.has_frame():
                self.hand_over()
            elif drained or not self.receive(&drained):
                break
            progressed = True
            if self.scheduler.reading_paused or self.scheduler.overdue:
                break
        self.return_inbox()
        return progressed

    cdef inline void return_inbox(self) noexcept:
        if self.inbox != NULL and self.inbox_start == self.inbox_end:
            self.link_set.frames.give_back(self.inbox)
            self.inbox = NULL
            self.inbox_start = self.inbox_end = 0

    cdef bint has_frame(self) noexcept:
        cdef size_t held = self.inbox_end - self.inbox_start
        cdef Header header
        if self.streaming.length:
            return held > 0
        if held < sizeof(Header):
            return False
        memcpy(&header, self.inbox + self.inbox_start, sizeof(Header))
        return (
            header.kind == FRAME_DATA
            or header.length > self.segment_size
            or held >= sizeof(Header) + header.length
        )

    cdef int hand_over(self) except -1:
        cdef Header header = self.streaming
        cdef bint is_data
        if header.length:
            header.length = min(<size_t>header.length, self.inbox_end - self.inbox_start)
            self.streaming.length -= header.length
        else:
            memcpy(&header, self.inbox + self.inbox_start, sizeof(Header))
            self.inbox_start += sizeof(Header)
            is_data = header.kind == FRAME_DATA
            if header.length:  # credit and answers come between transfers, and foretell nothing
                self.after_data = is_data
            if header.length > (self.max_data_frame if is_data else self.segment_size):
                self.fail(self.sink.protocol_error("a frame that is too long"))
                return 0
            if is_data:
                self.streaming = header
                return 0
        self.inbox_start += header.length
        self.sink.on_frame(&header, self.inbox + self.inbox_start - header.length)
        self.scheduler.spend(EFFORT_OF_FRAME + header.length)
        return 0

    cdef bint receive(self, bint* drained) except -1:
        """Read once from the socket. Returns whether anything came."""
        cdef size_t room = self.streaming.length
        cdef Destination direct = None
        cdef char* destination = NULL
        if room >= WORTH_BORROWING:
            direct = self.sink.destination_of(self.streaming.number)
            if direct is not None:
                destination = direct.landing(room, self.reads_through_python)
        if destination == NULL:
            direct = None
            room = self.make_room()
            destination = self.inbox + self.inbox_end
        cdef ssize_t count = self.read_some(destination, room)
        if count == 0:
            return self.broken
        drained[0] = <size_t>count < room
        if direct is None:
            self.inbox_end += count
        else:
            self.streaming.length -= count
            direct.landed(count)
        self.scheduler.spend(EFFORT_OF_SYSTEM_CALL + count)
        return True

    cdef ssize_t read_some(self, char* destination, size_t room) except -1:
        """Returns 0 if nothing is there yet, or if the link has failed."""
        cdef ssize_t count = socket_receive(self.descriptor, destination, room)
        if count > 0:
            return count
        if count < 0 and (errno == EAGAIN or errno == EINTR):
            self.signalled = self.emptying = False
            return 0
        if count < 0:
            self.note_end(errno)
        self.fail(self.end_cause or peer_ended())
        return 0

    cdef size_t make_room(self) except 0:
        cdef size_t held = self.inbox_end - self.inbox_start
        cdef size_t room = self.link_set.frames.frame_size - held
        if self.inbox == NULL:
            self.inbox = self.link_set.frames.take()
        elif self.inbox_start:
            memmove(self.inbox, self.inbox + self.inbox_start, held)
        self.inbox_start, self.inbox_end = 0, held
        # More of a large transfer probably follows, and should go straight to its destination.
        if self.after_data and self.streaming.length < WORTH_BORROWING:
            return min(room, self.streaming.length + <size_t>WORTH_BORROWING)
        return room
