# Notices when a program makes items in a burst, so that a link may send several of them together.
#
# An item that is held back waits if the program then blocks its loop. So a burst must be long.

cdef enum:
    ITEMS_OF_BURST = 32
    LONGEST_GAP_IN_BURST = 30 * MICROSECOND


@cython.final
cdef class Pace:
    cdef inline bint is_in_burst(self, Scheduler scheduler) noexcept:
        """The program has made an item. Only the time since `note_return` was its own."""
        if self.left_at == 0:
            return False
        if scheduler.recent_time() - self.left_at < LONGEST_GAP_IN_BURST:
            self.quick_items += 1
        else:
            self.quick_items = 0
        return self.quick_items >= ITEMS_OF_BURST

    cdef inline void note_return(self, Scheduler scheduler, bint must_wait) noexcept:
        self.left_at = 0 if must_wait else scheduler.recent_time()
