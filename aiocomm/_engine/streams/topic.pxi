# Publishing. An item is encoded once, and goes to every subscriber or to none.
#
# Subscribers are sent it from the user's own memory. Whoever still needs it after that, such as a
# slow subscriber or `retain`, shares one copy, so that the publisher can have its arrays back.

# Waiting for slow subscribers is given up once it has taken about as long as the copy will.
cdef double LEAST_PATIENCE = 0.002, PATIENCE_PER_BYTE = 2e-10


@cython.final
cdef class Publication(Operation):
    cdef str name(self):
        return "publish"

    cdef Pollable source(self):
        cdef Subscriber laggard = self.publisher.laggard()
        return None if laggard is None else laggard.source()

    cdef bint is_open_ended(self) noexcept:
        return self.publisher.lending is not self

    cdef int settle(self, State state, outcome) except -1:
        self.leave()
        if self.publisher.lending is self:
            self.publisher.lending = None
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        drop_after_section(self.item)
        self.item = None
        return Operation.settle(self, state, outcome)

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.scheduler.make_runnable(self.publisher)
        if self.publisher.lending is self:
            self.publisher.end_lending(False)
            return False
        self.settle(CANCELLED, None)
        return True

    @critical
    def lose_patience(self):
        self.is_out_of_patience = True
        if self.state == PENDING and not self.scheduler.forked:
            self.scheduler.make_runnable(self.publisher)

    @critical
    def on_filled(self, filling):
        error = filling.exception()
        if self.state != PENDING or self.scheduler.forked:
            return
        self.item.note_filled()
        if error is not None:
            self.fail(error)
        self.scheduler.make_runnable(self.publisher)


@cython.final
cdef class Publisher(Operation):
    """The state of a topic. It runs whenever a subscriber's state has changed."""

    cdef int add(self, Subscriber subscriber, bint skips) except -1:
        subscriber.join(self, self.subscribers, skips)
        return 0 if self.retained is None else subscriber.deliver(self.retained)

    cdef Request publish(self, Item item):
        cdef Publication publication
        if (
            self.waiting.size == 0 and self.lending is None and item.filling is None
            and item.size <= COPY_CHUNK and self.laggard() is None
        ):
            self.give_out(item)
            if self.needs_copy(item):
                self.copy(item, False)
            return new_request(self.scheduler, None)
        publication = Publication.__new__(Publication)
        publication.scheduler = self.scheduler
        publication.publisher, publication.item = self, item
        if item.filling is not None:
            item.filling.add_done_callback(publication.on_filled)
        request = new_request(self.scheduler, publication)
        self.waiting.append(publication)
        self.run()
        return request

    cdef int run(self) except -1:
        cdef Publication first
        while self.lending is None or self.end_lending(True):
            first = <Publication>self.waiting.first
            if first is None:
                if self.is_closed:
                    self.retained = None
                    for subscriber in self.subscribers:
                        (<Subscriber>subscriber).end_after_backlog()
                break
            if first.item.filling is not None or self.laggard() is not None:
                break
            self.lending = <Publication>self.waiting.pop()
            self.give_out(first.item)
        return 0

    cdef Subscriber laggard(self):
        """A subscriber that the next item must wait for, or None."""
        for subscriber in self.subscribers:
            if (<Subscriber>subscriber).holds_back():
                return <Subscriber>subscriber
        return None

    cdef int give_out(self, Item item) except -1:
        if self.retains:
            self.retained = item
        for subscriber in self.subscribers:
            (<Subscriber>subscriber).deliver(item)
        return 0

    # Giving the user's memory back.

    cdef bint needs_copy(self, Item item) except -1:
        if not item.is_borrowed:
            return False
        for subscriber in self.subscribers:
            if (<Subscriber>subscriber).holds(item):
                return True
        return self.retained is item

    cdef bint copy(self, Item item, bint may_pause) except -1:
        """Returns whether the user's memory is free. Without memory, those that need it fail."""
        cdef Subscriber subscriber
        try:
            if not item.copy_payload(self.scheduler, may_pause):
                return False
        except MemoryError:
            self.retained = None
            for subscriber in [each for each in self.subscribers if (<Subscriber>each).holds(item)]:
                subscriber.close()
            raise
        for subscriber in self.subscribers:
            subscriber.use_copy_of(item)
        return True

    cdef bint is_worth_lending(self, Publication publication) except -1:
        """Whether a subscriber that may hold the publisher back is about to take the item."""
        cdef Subscriber subscriber
        cdef Item item = publication.item
        if item.size <= COPY_CHUNK or item.copy is not None:
            return False
        for subscriber in self.subscribers:
            if subscriber.skips or not subscriber.holds(item):
                continue
            if publication.timer is None:
                publication.timer = self.scheduler.loop.call_later(
                    LEAST_PATIENCE + PATIENCE_PER_BYTE * item.size, publication.lose_patience
                )
            if subscriber.is_moving() or not publication.is_out_of_patience:
                return True
        return False

    cdef bint end_lending(self, bint may_pause) except -1:
        """Finish the publication that has been given out, if it is time to, and say so."""
        cdef Publication publication = self.lending
        if self.needs_copy(publication.item):
            if may_pause and self.is_worth_lending(publication):
                return False
            try:
                if not self.copy(publication.item, may_pause):
                    self.scheduler.make_runnable(self)
                    return False
            except MemoryError as error:
                publication.fail(error.with_traceback(None))
                return True
        publication.finish(None)
        return True


@cython.final
cdef class Topic:
    def __init__(self):
        raise TypeError("topics come from Worker.topic")

    def __repr__(self):
        state = "closed" if self.publisher.is_closed else f"{self.subscribers} subscribers"
        return f"<Topic {self.name!r}, {state}>"

    @property
    def subscribers(self):
        return len(self.publisher.subscribers)

    def publish(self, data):
        cdef Publisher publisher = self.publisher
        cdef Scheduler scheduler = publisher.scheduler
        cdef Item item
        if not scheduler.on_thread():
            return scheduler.call_on_thread(self.publish, (data,))
        if publisher.is_closed:
            raise StateError(f"the topic {self.name!r} is closed")
        item = encode_item(scheduler, self.pace, data, False)
        if item.size > self.max_item_bytes:
            raise LimitError(
                f"an item of {item.size} bytes passes max_message_bytes ({self.max_item_bytes}); "
                "split it, or raise the option here and at the subscribers"
            )
        enter_section()
        try:
            for subscriber in publisher.subscribers:
                if (<Subscriber>subscriber).is_due_a_poll():
                    # A poll may end subscriptions, so the loop skips one at worst.
                    scheduler.poll((<Subscriber>subscriber).source())
            request = publisher.publish(item)
            must_wait = request.operation is not None or scheduler.check_overdue()
            self.pace.note_return(scheduler, must_wait)
            return request
        finally:
            leave_section()

    def close(self):
        cdef Publisher publisher = self.publisher
        if publisher.scheduler.loop is not None and not publisher.scheduler.on_thread():
            return publisher.scheduler.call_on_thread(self.close)
        enter_section()
        try:
            if not publisher.is_closed:
                publisher.is_closed = True
                del self.topics[self.name]
                publisher.run()
        finally:
            leave_section()


cdef Topic open_topic(Scheduler scheduler, dict topics, str name, bint retains,
                      uint64_t max_item_bytes):
    if name in topics:
        raise ValueError(f"there is a topic named {name!r} already; use it, or close it first")
    cdef Topic topic = Topic.__new__(Topic)
    cdef Publisher publisher = Publisher.__new__(Publisher)
    publisher.scheduler, publisher.retains = scheduler, retains
    publisher.subscribers = []
    publisher.waiting = Queue.__new__(Queue)
    topic.name, topic.publisher, topic.topics = name, publisher, topics
    topic.pace, topic.max_item_bytes = Pace.__new__(Pace), max_item_bytes
    topics[name] = topic
    return topic
