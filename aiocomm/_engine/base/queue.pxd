cdef class Entry:
    cdef Queue queue
    cdef Entry before, after
    cdef Listing listing  # the first of its places in the queue's indexes
    cdef uint64_t tag, mask  # only a receive has a mask
    cdef uint64_t order

    cdef inline int leave(self) except -1
    cdef inline void set_order(self, uint64_t order) noexcept


@cython.final
cdef class Listing:
    cdef Entry entry
    cdef Index index
    cdef uint64_t key  # the bits of the tag that the index's mask has
    cdef Listing before, after
    cdef Listing other  # of the same entry, in another index
    cdef Listing next_in_bucket


@cython.final
cdef class Index:
    cdef uint64_t mask
    cdef list buckets  # chains of the oldest listing of each key
    cdef int unused_bits  # of a hash
    cdef Py_ssize_t key_count

    cdef inline size_t bucket_of(self, uint64_t key) noexcept
    cdef inline Listing oldest_with(self, uint64_t key)
    cdef inline int chain(self, Listing listing) except -1
    cdef int unchain(self, Listing listing) except -1
    cdef int grow(self) except -1
    cdef inline Entry find(self, uint64_t tag)
    cdef Listing listing_of(self, Entry entry)
    cdef int add(self, Entry entry) except -1
    cdef int remove(self, Entry entry) except -1


@cython.final
cdef class Queue:
    cdef Entry first, last
    cdef Py_ssize_t size
    cdef Entry last_put_back
    cdef dict indexes  # by mask
    cdef Index only_index  # saves looking in `indexes`, while `find` uses one mask
    cdef bint lists_by_own_mask  # for `find_accepting`; otherwise every index has every entry
    cdef Py_ssize_t steps_scanned

    cdef inline int append(self, Entry entry) except -1
    cdef inline int insert_in_order(self, Entry entry) except -1
    cdef int put_back(self, Entry entry) except -1
    cdef int insert_before(self, Entry entry, Entry successor) except -1
    cdef int remove(self, Entry entry) except -1
    cdef Entry pop(self)
    cdef list entries(self)
    cdef inline Entry find(self, uint64_t tag, uint64_t mask)
    cdef Entry search(self, uint64_t tag, uint64_t mask)
    cdef inline Entry find_accepting(self, uint64_t tag)
    cdef Entry search_accepting(self, uint64_t tag)
    cdef bint has_paid_for_index(self, Py_ssize_t steps) noexcept
    cdef int index_by(self, uint64_t mask) except -1
    cdef int add_to_indexes(self, Entry entry) except -1
    cdef int remove_from_indexes(self, Entry entry) except -1
