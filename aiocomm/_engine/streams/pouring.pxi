# Sends what an iterator yields: a handler's generator, or the argument of a call.
#
# The iterator goes on only once its last item has left, so it may yield the same buffer again.

cdef object EXHAUSTED = object()


@cython.final
cdef class Pause(Operation):
    """The wait until a spout has room."""

    cdef Pollable source(self):
        return self.spout.source()

    cdef bint is_open_ended(self) noexcept:
        return not self.spout.is_moving()


@cython.final
cdef class Spout(Outlet):
    def __cinit__(self):
        self.pace = Pace.__new__(Pace)

    cdef Request pour_one(self, data):
        """Send an item, and return what to await before the next, if anything."""
        cdef Item item = encode_item(
            self.scheduler, self.pace, data, self.sender.peer.link.takes_attachments
        )
        enter_section()
        try:
            if self.is_open:
                self.put(item, IDLES)
            must_wait = (
                self.state != PENDING or not self.has_room() or self.scheduler.check_overdue()
            )
            self.pace.note_return(self.scheduler, must_wait)
            return self.wait_for_room() if must_wait else None
        finally:
            leave_section()

    cdef Request wait_for_room(self):
        if not self.is_open:
            return None
        self.pause = Pause.__new__(Pause)
        self.pause.spout = self
        self.pause.scheduler = self.scheduler
        request = new_request(self.scheduler, self.pause)
        self.on_change()
        return request

    cdef int on_change(self) except -1:
        cdef Pause pause = self.pause
        if pause is None or (self.state == PENDING and not self.has_room()):
            return 0
        self.pause = None
        return pause.settle(FINISHED if self.state == PENDING else self.state, self.outcome)

    cdef int close(self) except -1:
        self.pause = None
        return Outlet.close(self)

    @critical
    def start(self):
        return self.wait_for_room()

    @critical
    def stop(self):
        """The task is unwinding, and must not be cancelled in the iterator's clean-up."""
        self.set_task(None)
        if self.send is not None:
            self.send.cancel()


async def pour(items, Spout spout):
    """Send all of an async iterable or an iterator, and close it however that ends."""
    cdef bint is_async = aio_is_async_iterable(items)
    cdef Request pause
    iterator = aiter(items) if is_async else items
    try:
        pause = spout.start()
        while spout.is_open:
            if pause is not None:
                await pause
            if is_async:
                try:
                    data = await iterator.__anext__()
                except StopAsyncIteration:
                    return
            elif (data := next(iterator, EXHAUSTED)) is EXHAUSTED:
                return
            pause = spout.pour_one(data)
            data = None
        # A cancellation that came while this task ran must land here, and not in the clean-up.
        await asyncio.sleep(0)
        raise asyncio.CancelledError()  # the iterator has caught the first one
    finally:
        spout.stop()
        if is_async and hasattr(iterator, "aclose"):
            await iterator.aclose()
        elif not is_async and hasattr(iterator, "close"):
            iterator.close()


async def pour_result(result, Spout spout):
    """Send the items of what a handler has returned."""
    if aio_is_awaitable(result) and not aio_is_async_iterable(result):
        result = await result
    if not (aio_is_async_iterable(result) or isinstance(result, collections.abc.Iterator)):
        raise TypeError(
            f"the handler gave a {type(result).__name__}, and a stream needs a generator; use "
            "call() for a single result"
        )
    await pour(result, spout)
