# One subscription, at the publisher.
#
# A subscriber that waits is given an item only when it has room. One that skips has a backlog, from
# which the oldest items are dropped, and it asks its peer to drop the still older ones there.

cdef enum:
    ITEMS_PER_POLL = 32


@cython.final
cdef class Subscriber(Outlet):
    """As an operation, it finishes when its topic is closed and the last item has left."""

    cdef int join(self, Runnable topic, list members, bint skips) except -1:
        self.topic, self.members, self.skips = topic, members, skips
        self.backlog = collections.deque()
        members.append(self)
        return self.sender.peer.send_control(FRAME_SUBSCRIBED, self.number, 0)

    cdef bint is_open_ended(self) noexcept:
        return True

    cdef inline bint holds_back(self) noexcept:
        return not self.skips and self.state == PENDING and not self.has_room()

    cdef inline bint holds(self, Item item) except -1:
        """Whether it still needs the topic's newest item."""
        return (self.send is not None and self.item is item) or (
            self.backlog_bytes and self.backlog[-1] is item
        )

    cdef inline bint is_due_a_poll(self) noexcept:
        """A publisher that never waits for it would not see its window open."""
        return self.skips and not self.has_room() and (
            (deque_length(<PyObject*>self.backlog) + self.dropped) % ITEMS_PER_POLL == 0
        )

    cdef int deliver(self, Item item) except -1:
        if self.state != PENDING:
            return 0
        if self.has_room() and self.backlog_bytes == 0:
            return self.send_item(item)
        self.backlog.append(item)
        self.backlog_bytes += charge_for(item.size)
        while self.skips and len(self.backlog) > 1 and (
            len(self.backlog) > ITEMS_WHEN_SKIPPING or self.backlog_bytes > MOST_WINDOW_BYTES
        ):
            self.backlog_bytes -= charge_for((<Item>self.backlog.popleft()).size)
            self.dropped += 1
        return self.send_backlog()

    cdef int send_backlog(self) except -1:
        cdef Item item
        while self.backlog_bytes and self.has_room() and self.state == PENDING:
            item = <Item>self.backlog.popleft()
            self.backlog_bytes -= charge_for(item.size)
            self.send_item(item)
        if self.backlog_bytes == 0:
            return self.finish(None) if self.is_ending and self.send is None else 0
        if self.skips and not self.has_asked_for_room and not self.is_moving():
            self.has_asked_for_room = True
            self.sender.peer.send_control(FRAME_SKIP, self.number, 0)
        return 0

    cdef inline int send_item(self, Item item) except -1:
        if self.dropped:
            self.sender.peer.send_control(FRAME_SKIP, self.number, self.dropped)
            self.dropped = 0
        # A publisher has other subscribers to serve, or its own work to go back to.
        self.put(item, SERVES_OTHERS)
        self.item = None if self.send is None else item
        return 0

    cdef int on_change(self) except -1:
        if self.send is None:
            self.item = None
        self.has_asked_for_room = False
        self.send_backlog()
        return self.scheduler.make_runnable(self.topic)

    cdef int use_copy_of(self, Item item) except -1:
        if self.send is not None and self.item is item:
            self.send.continue_from(item.payload)
        return 0

    cdef int end_after_backlog(self) except -1:
        self.is_ending = True
        return self.send_backlog()

    cdef int close(self) except -1:
        if self.is_open and self.topic is not None:
            self.members.remove(self)
            self.backlog.clear()
            self.backlog_bytes = 0
            self.item = None
            self.scheduler.make_runnable(self.topic)
        return Outlet.close(self)
