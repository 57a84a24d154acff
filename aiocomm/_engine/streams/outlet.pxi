# The sending end of a stream. It sends one item at a time, as far as the peer's window allows.

cdef int64_t MOST_GRANTED = <int64_t>1 << 61


cdef class Outlet(Operation):
    """As an operation, it fails if an item could not be sent although the peer is there."""

    cdef int open(self, Sender sender, dict siblings, uint32_t number, int64_t items,
                  int64_t size) except -1:
        self.scheduler = sender.peer.scheduler
        self.sender, self.siblings, self.number = sender, siblings, number
        self.items, self.bytes = items, size
        siblings[number] = self
        self.is_open = True
        return 0

    cdef inline void set_task(self, task) noexcept:
        self.task = task

    cdef Pollable source(self):
        return self.sender.peer.link

    cdef inline bint has_room(self) noexcept:
        return self.send is None and self.items > 0 and self.bytes >= 0

    cdef inline bint is_moving(self) noexcept:
        """Whether an item is on its way, and needs nothing more from the reader."""
        return self.send is not None and self.send.stage >= STREAMING

    @cython.final
    cdef int put(self, Item item, Meanwhile meanwhile) except -1:
        """It must have room. Unless `send` is set afterwards, the payload is no longer in use."""
        cdef Sender sender = self.sender
        cdef Link link = sender.peer.link
        cdef Payload payload = item.payload
        cdef aio_cursor cursor = aio_cursor(payload.spans, payload.count, 0)
        cdef uint64_t tag = self.number
        cdef int status = NO_RESOURCE
        if item.size > sender.max_message_bytes:
            return self.fail(sender.too_large(item.size))
        self.items -= 1
        self.bytes -= charge_for(item.size)
        if not self.has_room():
            tag |= FILLS_WINDOW
        if (
            self.bytes >= 0 and item.filling is None and link.pending.size == 0 and not link.broken
            and sender.fits_one_frame(item.size, &payload.layout)
        ):
            link.cork(item.is_in_burst)
            status = sender.put_one_frame(
                CONTEXT_ITEMS, tag, &payload.layout, payload.meta_size, item.size, &cursor
            )
        if status != NO_RESOURCE:
            return link.stop_borrowing() if status == IN_PROGRESS else 0

        # It joins no epoch, since a flush of the endpoint must not wait for a slow reader.
        cdef Send send = new_send(sender, CONTEXT_ITEMS, tag, payload, 0)
        send.allow_pickup(meanwhile)
        if self.bytes < 0:
            send.wait_for_pull()
        if item.filling is not None:
            send.wait_for_device(item.filling)
        self.send = send
        link.submit(send)
        if send.state == FINISHED:
            self.send = None
        elif send.state == PENDING:
            send.set_waiter(self)
        else:
            self.scheduler.make_runnable(self)
        return 0

    cdef int run(self) except -1:
        """The send has ended."""
        cdef Send send = self.send
        if send is None:
            return 0
        self.send = None
        # If the reader has refused the item or has gone, other frames say what follows.
        if send.state == FAILED and not isinstance(send.outcome, EndpointClosedError):
            self.fail(send.outcome)
        return self.on_change()

    @cython.final
    cdef int on_window(self, uint32_t items, uint64_t size) except -1:
        if size > <uint64_t>MOST_GRANTED or max(self.items, self.bytes) > MOST_GRANTED:
            raise self.sender.peer.protocol_error("an impossible window")
        self.items += items
        self.bytes += size
        return self.on_change()

    cdef int on_change(self) except -1:
        """It may have room again, or have failed."""
        raise NotImplementedError

    cdef bint cancel(self) except -1:
        self.close()
        return True

    cdef int close(self) except -1:
        """Withdraw the item that is under way, and cancel the task."""
        if not self.is_open:
            return 0
        self.is_open = False
        del self.siblings[self.number]
        send, self.send = self.send, None
        if send is not None:
            (<Send>send).cancel()
        task, self.task = self.task, None
        if task is not None and self.scheduler.can_wake(task):
            task.cancel()
        return self.settle(CANCELLED, None)
