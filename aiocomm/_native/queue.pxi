# Intrusive queues: adding, removing and finding by tag take constant time and allocate nothing.

cdef enum:
    LONGEST_SCAN = 8


@cython.no_gc
cdef class Entry:
    cdef Queue queue
    cdef Entry before, after
    cdef Entry before_alike, after_alike  # a circle of equal tags, while the queue is indexed
    cdef uint64_t tag
    cdef uint64_t order

    cdef inline int leave(self) except -1:
        if self.queue is not None:
            self.queue.remove(self)
        return 0


def order_of(Entry entry):
    return entry.order


@cython.final
cdef class Queue:
    """Entries in order. The index by tag exists only once a search has needed it."""

    cdef Entry first, last
    cdef Py_ssize_t size
    cdef dict index

    cdef inline int append(self, Entry entry) except -1:
        return self.insert_before(entry, None)

    cdef inline int insert_in_order(self, Entry entry) except -1:
        cdef Entry successor = None
        if self.last is not None and self.last.order > entry.order:
            successor = self.first
            while successor.order < entry.order:
                successor = successor.after
        return self.insert_before(entry, successor)

    cdef int insert_before(self, Entry entry, Entry successor) except -1:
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
        if self.index is not None:
            self.add_to_index(entry)
        return 0

    cdef int remove(self, Entry entry) except -1:
        if self.index is not None:
            self.remove_from_index(entry)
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
            self.index = None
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
        cdef Entry entry = self.first
        if mask != UINT64_MAX or self.size <= LONGEST_SCAN:
            while entry is not None and (entry.tag ^ tag) & mask:
                entry = entry.after
            return entry
        if self.index is None:
            self.index = {}
            while entry is not None:
                self.add_to_index(entry)
                entry = entry.after
        return <Entry>self.index.get(tag)

    cdef int add_to_index(self, Entry entry) except -1:
        cdef Entry oldest = <Entry>self.index.setdefault(entry.tag, entry)
        cdef Entry successor = oldest
        if oldest is entry:
            entry.before_alike = entry.after_alike = entry
            return 0
        if entry.order < oldest.order:
            self.index[entry.tag] = entry
        elif entry.order < oldest.before_alike.order:
            while successor.order < entry.order:
                successor = successor.after_alike
        entry.after_alike = successor
        entry.before_alike = successor.before_alike
        entry.before_alike.after_alike = entry
        successor.before_alike = entry
        return 0

    cdef int remove_from_index(self, Entry entry) except -1:
        key = entry.tag
        if entry.after_alike is entry:
            del self.index[key]
        else:
            if self.index[key] is entry:
                self.index[key] = entry.after_alike
            entry.before_alike.after_alike = entry.after_alike
            entry.after_alike.before_alike = entry.before_alike
        entry.before_alike = entry.after_alike = None
        return 0
