cdef enum:
    SPARE_BYTES = 64 * KiB

cdef struct Place:  # a region, in one slice
    char* data  # NULL if its bytes are not side by side and in this machine's byte order
    PyObject* operand  # NULL unless it is in the user's memory
    size_t offset, length


@cython.final
cdef class Workspace:
    cdef int size
    cdef SharedSegment segment
    cdef PeerMemory peers
    cdef Records records
    cdef Block scratch, spare

    cdef Arithmetic arithmetic
    cdef ExchangePlan plan
    cdef Schedule schedule
    cdef size_t total, written_bytes
    cdef uint64_t slices, slices_in_flight

    cdef inline void share(self, SharedSegment segment, PeerMemory peers) noexcept
    cdef inline void begin(self, Arithmetic arithmetic, ExchangePlan plan) noexcept
    cdef inline int load(self, Schedule schedule, size_t total) except -1
    cdef inline void end(self) noexcept
    cdef int locate(self, const Region* region, uint64_t slice, Place* place) except -1
    cdef inline void read(self, const Place* place, size_t offset, char* to, size_t length) noexcept
    cdef inline void write(self, const Place* place, size_t offset, const char* source,
                           size_t length) noexcept
    cdef ssize_t copy(self, const Step* step, uint64_t slice) except -1
    cdef ssize_t fold(self, const Step* step, uint64_t slice) except -1
    cdef bint expose(self, const Step* step) except -1
    cdef ssize_t pull(self, const Step* step, uint64_t slice) except -2
