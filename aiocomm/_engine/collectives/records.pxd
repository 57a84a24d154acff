@cython.final
cdef class Records:
    cdef const char** starts  # by number, once a record has come
    cdef Block table
    cdef list bundles
    cdef list payloads
    cdef size_t riding_bytes

    cdef inline int begin(self, Schedule schedule, list payloads) except -1
    cdef inline void end(self) noexcept
    cdef inline size_t size_of(self, int number) noexcept
    cdef size_t write(self, int number, char* to) noexcept
    cdef inline void show(self, int number, char* to, SharedSegment segment) noexcept
    cdef inline void find_at(self, int number, const char* start) noexcept
    cdef int unpack(self, bytes bundle, const Step* step) except -1
