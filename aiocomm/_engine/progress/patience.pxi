# Decides whether a wait is worth spinning for.
#
# Spinning saves a sleep and a wake-up, and costs the whole wait. So it is paid for out of a credit,
# which grows by what it saves. A tight exchange earns more than it spends. Requests that come at a
# steady pace earn less, and then the worker sleeps between them.
#
# On a busy virtual machine a wake-up can take longer than `limit`. Two peers that both slept once
# would then each outwait the other's spin for ever. So a tight exchange also saves up a longer
# window, in which to outlast a peer that is held up.

cdef enum:
    DEFAULT_SPIN = 200 * MICROSECOND  # a user who asks for more wants busy waits, at any cost
    COST_OF_SLEEP = 40 * MICROSECOND
    CREDIT_TO_START = 64 * MICROSECOND  # enough to see a sleeping peer wake up and answer
    MOST_CREDIT = 2 * MILLISECOND
    TIME_PER_FREE_CREDIT = 64  # this share of all time goes on finding out if spinning pays again
    DEAREST_LOOK = 10 * MICROSECOND  # any more time between two went to other tasks or processes
    LONGEST_WINDOW = 10  # times `limit`
    IDLE_WAIT = 20 * MILLISECOND  # longer than any wake-up, so the exchange was over
    LONGEST_FREE_WAIT = 2 * MILLISECOND


@cython.final
cdef class Patience:
    def __cinit__(self, uint64_t limit):
        self.limit = self.window = limit
        self.is_rationed = limit <= DEFAULT_SPIN

    cdef inline bint may_spin(self, uint64_t now) noexcept:
        if now > self.funded_at:
            self.earn((now - self.funded_at) // TIME_PER_FREE_CREDIT)
            self.funded_at = now
        return self.has_credit or not self.is_rationed or now < self.free_until

    cdef inline void earn(self, uint64_t amount) noexcept:
        self.credit = min(self.credit + <int64_t>amount, <int64_t>MOST_CREDIT)
        self.has_credit |= self.credit >= CREDIT_TO_START

    cdef inline void note_idle(self, uint64_t now) noexcept:
        """There is nothing to do, and the scheduler is going to look again."""
        if not self.is_spinning:
            self.began_at = now
        elif max(self.looked_at, self.free_until) <= now < self.began_at + self.limit:
            self.credit -= min(now - self.looked_at, <uint64_t>DEAREST_LOOK)
            if self.credit <= 0:
                self.credit = self.has_credit = 0
        self.is_spinning = True
        self.looked_at = now

    cdef inline void note_progress(self) noexcept:
        if not self.is_spinning:
            return
        cdef uint64_t wait = self.looked_at - self.began_at
        cdef uint64_t interval = self.looked_at - self.rewarded_at
        self.is_spinning = False
        self.rewarded_at = self.looked_at
        # One sleep would have covered a whole burst, so its later messages earn little.
        self.earn(min(2 * interval, <uint64_t>COST_OF_SLEEP))
        if wait > self.limit:
            self.window = max(self.window, self.limit + wait) - wait
        elif self.is_rationed:
            self.window = min(
                self.window + min(interval, self.limit) // 2, LONGEST_WINDOW * self.limit
            )

    cdef inline void note_going_to_sleep(self) noexcept:
        self.is_spinning = False

    cdef inline void note_woken_after(self, uint64_t wait) noexcept:
        if wait > IDLE_WAIT:
            self.window = min(self.window, self.limit)
        self.window = max(self.window // 2, self.limit if wait < 2 * self.limit else 0)
        # Spinning would have paid. This is how two sleepers get back to a tight exchange.
        if wait < COST_OF_SLEEP:
            self.earn(COST_OF_SLEEP - wait)

    cdef inline void widen_window(self, uint64_t wait) noexcept:
        """A peer is known to answer within about `wait`, so sleeping would only add a wake-up."""
        if wait <= LONGEST_WINDOW * self.limit:
            self.window = max(self.window, wait)

    cdef inline void note_bulk(self, size_t size) noexcept:
        """Bytes were moved, and the peer may take as long over its part."""
        self.earn(size // 2)

    cdef inline void expect_answer(self, uint64_t now) noexcept:
        """A task waits for work that a peer has in hand, which will end without new traffic."""
        self.free_until = now + LONGEST_FREE_WAIT

    cdef inline void note_answer(self) noexcept:
        self.free_until = 0
