# The kernel's single copy: a receiver picks an extent of bytes up from the sender's own memory.
#
# Either side may end a pickup at any point. The rest of the bytes then go through the ring.

cdef enum:
    LONGEST_SLICE = 4 * MiB
    # A long extent starts with less, since the peer's own send may still wait for an answer.
    SHORT_SLICE = 256 * KiB
    # The kernel copies with `rep movsb`. On AMD's Zen that is many times slower if the destination
    # lies less than this far past the source within a page.
    ALIASED_BYTES = 32
    # The least that is worth a pickup in an exchange.
    LEAST_WHEN_CROWDED = 32 * KiB
    LEAST_BETWEEN_CACHES = 64 * KiB
    LEAST_WITHIN_CACHE = MiB
    SHORT_ONES_PER_PROBE = 32
    BYTES_PER_TICK = MiB
    MOST_TICKS = 16


@cython.final
cdef class OutgoingPickup:
    """The one extent that a link's peer may be reading."""

    def __cinit__(self):
        self.mark = int.from_bytes(os.urandom(8))

    cdef bint wins_in_exchange(self, size_t length, bint is_crowded, aio_gauge* gauge) noexcept:
        """`gauge` is that of the ring's copies, and so shows whether the cores share a cache."""
        if length > LEAST_WITHIN_CACHE or (is_crowded and length >= LEAST_WHEN_CROWDED):
            return True
        if length < LEAST_BETWEEN_CACHES or not gauge.past_cache:
            return False
        self.short_ones += 1
        if self.short_ones % SHORT_ONES_PER_PROBE:
            return True
        aio_gauge_probe_next(gauge)  # the cores may have moved
        return False

    cdef void open(self, aio_pickup* shared, const char* data, size_t length,
                   bint is_timed) noexcept:
        # It starts past the last one's end, so a receiver that is still reading that one fails.
        cdef uint64_t position = self.extent.position + self.extent.length + 1
        self.mark += 1  # so that a child that was forked earlier cannot pass for this process
        self.extent = Extent(<size_t>data, length, position, <size_t>&self.mark)
        self.shared = shared
        self.is_open, self.is_timed = True, is_timed
        self.ticks_left = min(1 + length // BYTES_PER_TICK, <size_t>MOST_TICKS)
        aio_pickup_open(shared, position)

    cdef bint outlasts_tick(self) noexcept:
        """Whether it is timed, and has not yet gone unread for too many ticks."""
        if not self.is_timed:
            return False
        cdef uint64_t word = aio_pickup_look(self.shared)
        self.ticks_left -= word == self.word_at_tick
        self.word_at_tick = word
        return self.ticks_left > 0

    cdef inline bint is_over(self) noexcept:
        return self.is_open and aio_pickup_look(self.shared) & AIO_PICKUP_CLOSED

    cdef size_t close(self) noexcept:
        """Returns how many bytes the receiver has. It can get no more."""
        if not self.is_open:
            return 0
        cdef uint64_t word = aio_pickup_close(self.shared)
        cdef size_t count = min(
            aio_pickup_position(word) - self.extent.position, self.extent.length
        )
        self.is_open = False
        self.is_forbidden = word & AIO_PICKUP_FORBIDDEN
        self.bytes_picked_up += count
        return count


@cython.final
cdef class IncomingPickup:
    """What is left to read of the latest extent that `process` has offered."""

    def __cinit__(self, int process):
        self.process = process

    cdef void expect(self, aio_pickup* shared, Header* header, const char* payload) noexcept:
        memcpy(&self.rest, payload, sizeof(Extent))
        self.shared = shared
        self.slice_size = SHORT_SLICE if self.rest.length > LONGEST_SLICE else LONGEST_SLICE
        self.mark, self.number = header.tag, header.number
        self.only_if_matched = header.flags & FLAG_ONLY_IF_MATCHED

    cdef inline bint is_due(self, Destination destination) noexcept:
        """Storing a message that its receive is about to ask for would copy it twice after all."""
        return destination is None or destination.is_matched() or not self.only_if_matched

    cdef size_t read_slice(self, Destination destination) noexcept:
        """Returns how many bytes have been written where `destination.landing` said."""
        cdef size_t length = min(self.rest.length, self.slice_size)
        cdef char* to = NULL if destination is None else destination.landing(length, False)
        if to == NULL or not aio_pickup_is_open_at(self.shared, self.rest.position):
            return self.decline(False)
        if 0 < (<size_t>to - self.rest.address) % PAGE < ALIASED_BYTES:
            return self.decline(False)
        cdef uint64_t mark = 0
        cdef ssize_t count = read_marked_memory(
            self.process, self.rest.mark_address, &mark, self.rest.address, to, length
        )
        # Either the kernel forbids it, or that is another process.
        cdef bint is_forbidden = count < 0 or mark != self.mark
        cdef int flags = AIO_PICKUP_CLOSED if <size_t>count == self.rest.length else 0
        if (
            is_forbidden or count == 0  # such as a device's memory
            or not aio_pickup_advance(self.shared, self.rest.position, count, flags)
        ):
            memset(to, 0, max(count, 0))  # the sender no longer means us to have those bytes
            return self.decline(is_forbidden)
        self.rest.address += count
        self.rest.position += count
        self.rest.length -= count
        self.slice_size = LONGEST_SLICE
        return count

    cdef size_t decline(self, bint for_good) noexcept:
        cdef int flags = AIO_PICKUP_CLOSED | (AIO_PICKUP_FORBIDDEN if for_good else 0)
        aio_pickup_advance(self.shared, self.rest.position, 0, flags)
        self.rest.length = 0
        return 0
