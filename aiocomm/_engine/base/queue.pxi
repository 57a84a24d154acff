# Intrusive queues: adding, removing and finding by tag take constant time and allocate nothing.

cdef enum:
    LONGEST_SCAN = 8
    STEPS_PER_LOOKUP = 16  # one use of an index costs as much as this many steps of a scan
    MAX_INDEXES = 16
    FIRST_BUCKET_BITS = 4

# It is random so that a peer cannot choose tags that share a bucket.
cdef uint64_t HASH_MULTIPLIER = int.from_bytes(os.urandom(8)) | 1


@cython.no_gc
cdef class Entry:
    """Something that can be in one queue at a time."""

    cdef inline int leave(self) except -1:
        if self.queue is not None:
            self.queue.remove(self)
        return 0

    cdef inline void set_order(self, uint64_t order) noexcept:
        self.order = order


def order_of(Entry entry):
    return entry.order


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Listing:
    """An entry's place in one index, in a circle of those with the same key, oldest first."""


@cython.final
@cython.no_gc
cdef class Index:
    """Finds a queue's entries by some bits of their tags, in constant time."""

    def __cinit__(self, uint64_t mask):
        self.mask = mask
        self.buckets = [None] * (1 << FIRST_BUCKET_BITS)
        self.unused_bits = 64 - FIRST_BUCKET_BITS

    # A hash table of its own, because a dict would need an object for each key.

    cdef inline size_t bucket_of(self, uint64_t key) noexcept:
        key *= HASH_MULTIPLIER
        # One product alone leaves consecutive keys in clumps, for some multipliers.
        return (key ^ key >> 32) * HASH_MULTIPLIER >> self.unused_bits

    cdef inline Listing oldest_with(self, uint64_t key):
        cdef Listing listing = <Listing>PyList_GET_ITEM(self.buckets, self.bucket_of(key))
        while listing is not None and listing.key != key:
            listing = listing.next_in_bucket
        return listing

    cdef inline int chain(self, Listing listing) except -1:
        cdef size_t bucket = self.bucket_of(listing.key)
        listing.next_in_bucket = <Listing>PyList_GET_ITEM(self.buckets, bucket)
        self.buckets[bucket] = listing
        self.key_count += 1
        return 0

    cdef int unchain(self, Listing listing) except -1:
        cdef size_t bucket = self.bucket_of(listing.key)
        cdef Listing previous = <Listing>PyList_GET_ITEM(self.buckets, bucket)
        if previous is listing:
            self.buckets[bucket] = listing.next_in_bucket
        else:
            while previous.next_in_bucket is not listing:
                previous = previous.next_in_bucket
            previous.next_in_bucket = listing.next_in_bucket
        listing.next_in_bucket = None
        self.key_count -= 1
        return 0

    cdef int grow(self) except -1:
        cdef Listing listing, following
        cdef list old_buckets = self.buckets
        self.buckets = [None] * (4 * len(old_buckets))
        self.unused_bits -= 2
        self.key_count = 0
        for following in old_buckets:
            while following is not None:
                listing, following = following, following.next_in_bucket
                self.chain(listing)
        return 0

    # Entries.

    cdef inline Entry find(self, uint64_t tag):
        cdef Listing listing = self.oldest_with(tag & self.mask)
        return None if listing is None else listing.entry

    cdef Listing listing_of(self, Entry entry):
        cdef Listing listing = None if entry is None else entry.listing
        while listing is not None and listing.index is not self:
            listing = listing.other
        return listing

    cdef int add(self, Entry entry) except -1:
        """`entry` is in its queue already."""
        if 2 * self.key_count == PyList_GET_SIZE(self.buckets):
            self.grow()
        cdef Listing listing = Listing.__new__(Listing)
        listing.key = entry.tag & self.mask
        cdef Listing oldest = self.oldest_with(listing.key)
        cdef Listing successor = oldest
        listing.entry, listing.index = entry, self
        listing.other, entry.listing = entry.listing, listing
        if oldest is None:
            listing.before = listing.after = listing
            return self.chain(listing)
        if entry.order < oldest.entry.order:
            self.unchain(oldest)
            self.chain(listing)
        elif entry.order < oldest.before.entry.order:
            # Entries that come back together are usually neighbours, which spares the walk.
            neighbour = self.listing_of(entry.before)
            if neighbour is not None and neighbour.key == listing.key:
                successor = neighbour
            while successor.entry.order < entry.order:
                successor = successor.after
        listing.after = successor
        listing.before = successor.before
        listing.before.after = listing
        successor.before = listing
        return 0

    cdef int remove(self, Entry entry) except -1:
        cdef Listing listing = entry.listing, previous = None
        while listing.index is not self:
            previous, listing = listing, listing.other
        if previous is None:
            entry.listing = listing.other
        else:
            previous.other = listing.other
        if listing.after is listing:
            self.unchain(listing)
        else:
            if self.oldest_with(listing.key) is listing:
                self.unchain(listing)
                self.chain(listing.after)
            listing.before.after = listing.after
            listing.after.before = listing.before
        listing.before = listing.after = None
        return 0


@cython.final
cdef class Queue:
    """Entries in order. An index is made only once scanning has cost as much as making it.

    A queue is searched either by `find` or by `find_accepting`, never by both.
    """

    cdef inline int append(self, Entry entry) except -1:
        return self.insert_before(entry, None)

    cdef inline int insert_in_order(self, Entry entry) except -1:
        if self.last is None or self.last.order <= entry.order:
            return self.insert_before(entry, None)
        return self.put_back(entry)

    cdef int put_back(self, Entry entry) except -1:
        # Cancelled receives give their messages back in order, each just after the one before.
        cdef Entry successor = self.last_put_back
        if successor is None or successor.order > entry.order:
            successor = self.first
        while successor.order < entry.order:
            successor = successor.after
        self.last_put_back = entry
        return self.insert_before(entry, successor)

    cdef int insert_before(self, Entry entry, Entry successor) except -1:
        require_section()
        entry.queue = self
        if self.size == 0:
            self.first = self.last = entry
            self.size = 1
            return 0
        entry.after = successor
        if successor is None:
            entry.before = self.last
            self.last = entry
        else:
            entry.before = successor.before
            successor.before = entry
        if entry.before is None:
            self.first = entry
        else:
            entry.before.after = entry
        self.size += 1
        if self.indexes is not None:
            self.add_to_indexes(entry)
        return 0

    cdef int remove(self, Entry entry) except -1:
        require_section()
        if entry is self.last_put_back:
            self.last_put_back = None
        if self.indexes is not None:
            self.remove_from_indexes(entry)
        elif self.size == 1:
            self.size = 0
            entry.queue = self.first = self.last = None
            return 0
        if entry.before is None:
            self.first = entry.after
        else:
            entry.before.after = entry.after
        if entry.after is None:
            self.last = entry.before
        else:
            entry.after.before = entry.before
        entry.before = entry.after = None
        self.size -= 1
        if self.size == 0:
            self.indexes = self.only_index = None
        entry.queue = None
        return 0

    cdef Entry pop(self):
        cdef Entry entry = self.first
        self.remove(entry)
        return entry

    cdef list entries(self):
        cdef list entries = []
        cdef Entry entry = self.first
        while entry is not None:
            entries.append(entry)
            entry = entry.after
        return entries

    cdef inline Entry find(self, uint64_t tag, uint64_t mask):
        """The first entry whose tag equals `tag` on the bits of `mask`."""
        if self.first is None or (self.first.tag ^ tag) & mask == 0:
            return self.first
        return self.search(tag, mask)

    cdef Entry search(self, uint64_t tag, uint64_t mask):
        cdef Index index = self.only_index
        cdef Entry entry = self.first
        cdef Py_ssize_t steps = 0
        if self.indexes is not None and (index is None or index.mask != mask):
            index = <Index>self.indexes.get(mask)
        if index is not None:
            return index.find(tag)
        while entry is not None and (entry.tag ^ tag) & mask:
            entry = entry.after
            steps += 1
        if self.has_paid_for_index(steps):
            self.index_by(mask)
        return entry

    cdef inline Entry find_accepting(self, uint64_t tag):
        """The first entry whose tag equals `tag` on the bits of its own mask."""
        if self.first is None or (self.first.tag ^ tag) & self.first.mask == 0:
            return self.first
        return self.search_accepting(tag)

    cdef Entry search_accepting(self, uint64_t tag):
        cdef Entry entry = self.first, best = None
        cdef Py_ssize_t steps = 0
        if self.indexes is not None and STEPS_PER_LOOKUP * len(self.indexes) < self.size:
            for index in self.indexes.values():
                entry = (<Index>index).find(tag)
                if entry is not None and (best is None or entry.order < best.order):
                    best = entry
            return best
        while entry is not None and (entry.tag ^ tag) & entry.mask:
            entry = entry.after
            steps += 1
        if self.indexes is None and self.has_paid_for_index(steps):
            self.indexes, self.lists_by_own_mask = {}, True
            for each in self.entries():
                self.add_to_indexes(each)
        return entry

    cdef bint has_paid_for_index(self, Py_ssize_t steps) noexcept:
        if steps > LONGEST_SCAN:
            self.steps_scanned += steps
            if self.steps_scanned > STEPS_PER_LOOKUP * self.size:
                self.steps_scanned = 0
                return True
        return False

    cdef int index_by(self, uint64_t mask) except -1:
        cdef Index index = Index(mask), oldest = None
        if self.indexes is None:
            self.indexes = {}
        elif len(self.indexes) == MAX_INDEXES:
            oldest = self.indexes.pop(next(iter(self.indexes)))
        self.indexes[mask] = index
        self.only_index = index if len(self.indexes) == 1 else None
        for entry in self.entries():
            index.add(entry)
            if oldest is not None:
                oldest.remove(entry)
        return 0

    cdef int add_to_indexes(self, Entry entry) except -1:
        if self.only_index is not None:
            return self.only_index.add(entry)
        if not self.lists_by_own_mask:
            for index in self.indexes.values():
                (<Index>index).add(entry)
            return 0
        index = self.indexes.get(entry.mask)
        if index is None:
            index = self.indexes[entry.mask] = Index(entry.mask)
        return (<Index>index).add(entry)

    cdef int remove_from_indexes(self, Entry entry) except -1:
        cdef Index index
        while entry.listing is not None:
            index = entry.listing.index
            index.remove(entry)
            if self.lists_by_own_mask and index.key_count == 0:
                del self.indexes[index.mask]
        return 0
