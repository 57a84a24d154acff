# Waiting for earlier operations. Each flush ends an epoch, so neither it nor they need a search.


@cython.final
cdef class Epoch:
    """Counts the unfinished operations that started between two flushes."""

    cdef inline Epoch add_one(self):
        self.unfinished += 1
        return self

    cdef int remove_one(self) except -1:
        self.unfinished -= 1
        if self.unfinished == 0 and self.flush is not None:
            # Not from here: one flush ending lets the next one go, however many there are.
            self.flush.scheduler.make_runnable(self.flush)
        return 0


@cython.final
cdef class Flush(Operation):
    cdef Pollable source(self):
        return self.flushes.outflow.peer.link

    cdef int run(self) except -1:
        """Everything earlier has left."""
        cdef Outflow outflow = self.flushes.outflow
        if self.next_epoch is None:
            return 0
        if self.state != PENDING or not self.confirms:
            return self.retire(FINISHED, None)
        if self.flushes.unreported_error is not None:
            error, self.flushes.unreported_error = self.flushes.unreported_error, None
            return self.retire(FAILED, error)
        if outflow.messages_confirmed == outflow.messages_sent:
            return self.retire(FINISHED, None)
        if outflow.error is not None and not outflow.peer.closed_here:
            return self.retire(FAILED, outflow.error)
        self.messages = outflow.messages_sent
        self.number = outflow.unused_number()
        outflow.expect_answer(self.number, self)
        return outflow.peer.send_control(FRAME_FLUSH, self.number, 0)

    cdef int on_ack(self) except -1:
        self.flushes.outflow.count_confirmed(self.messages)
        return self.retire(FINISHED, None)

    cdef int retire(self, State state, outcome) except -1:
        epoch, self.next_epoch = self.next_epoch, None
        if epoch is None:
            return 0
        self.flushes.outflow.forget_number(self.number)
        self.leave()
        self.settle(state, outcome)
        return (<Epoch>epoch).remove_one()

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.settle(CANCELLED, None)
        if self.number:
            self.retire(CANCELLED, None)
        return True


@cython.final
cdef class Flushes:
    """One connection's flushes, what they wait for, and the errors that they must report."""

    def __cinit__(self, Outflow outflow):
        self.outflow = outflow
        self.epoch = Epoch.__new__(Epoch)
        self.waiting = Queue.__new__(Queue)

    cdef Request start(self, bint confirms):
        enter_section()
        try:
            return new_request(self.outflow.peer.scheduler, self.end_epoch(confirms))
        finally:
            leave_section()

    cdef Flush end_epoch(self, bint confirms):
        """The flush that waits for the epoch, or None if there is nothing to wait for."""
        cdef Epoch epoch = self.epoch
        if (
            epoch.unfinished == 0 and self.outflow.messages_confirmed == self.outflow.messages_sent
            and self.lost_error is None and self.unreported_error is None
        ):
            return None
        cdef Flush flush = Flush.__new__(Flush)
        flush.scheduler = self.outflow.peer.scheduler
        flush.note_start()
        flush.flushes = self
        flush.confirms = confirms
        if confirms and self.lost_error is not None:
            flush.fail(self.lost_error)
            return flush
        self.epoch = Epoch.__new__(Epoch)
        flush.next_epoch = self.epoch.add_one()
        self.waiting.append(flush)
        epoch.flush = flush
        if epoch.unfinished == 0:
            flush.run()
        return flush

    cdef inline void count_memory_operations(self, int change) noexcept:
        self.memory_backlog += change

    # Errors.

    cdef inline void note_loss(self, error) noexcept:
        if self.lost_error is None:
            self.lost_error = error

    cdef int end(self, error, bint any_unsent) except -1:
        """Sending has ended. Fail the flushes that cover something which may not have arrived."""
        cdef Flush flush
        cdef uint64_t confirmed = self.outflow.messages_confirmed
        cdef bint lost = any_unsent or confirmed != self.outflow.messages_sent
        if lost:
            self.note_loss(error)
        for flush in self.waiting.entries():
            if lost and flush.confirms and not 0 < flush.messages <= confirmed:
                flush.retire(FAILED, error)
            else:
                flush.retire(FINISHED, None)
        return 0

    cdef int fail_all(self, error) except -1:
        """Earlier sends have been purged, so no flush can confirm them."""
        cdef Flush flush
        self.lost_error = error
        for flush in self.waiting.entries():
            if flush.confirms:
                flush.retire(FAILED, error)
            else:
                flush.retire(FINISHED, None)
        return 0

    cdef int report_later(self, error, bint is_logged) except -1:
        if self.unreported_error is None:
            # Without the traceback, whose frames hold the user's buffer and the region.
            self.unreported_error = error.with_traceback(None)
            self.has_logged_error = is_logged
        return 0

    cdef int log_unreported_error(self) except -1:
        """The connection has ended, so the flush that would raise this may never come."""
        if self.unreported_error is not None and not self.has_logged_error:
            self.has_logged_error = True
            log.warning("an atomic_nowait that no flush followed failed: %s", self.unreported_error)
        return 0
