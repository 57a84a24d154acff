# A span is a run of bytes, perhaps strided. A cursor is a position in several spans.

cdef extern from "aiocomm/_engine/buffers/copy.h" nogil:
    enum: AIO_GAUGED_BYTES
    copy_function aio_copy_bulk
    ctypedef struct aio_gauge:
        bint past_cache
    void aio_copy_for_peer(aio_gauge* gauge, char* to, const char* source, size_t length)
    void aio_gauge_probe_next(aio_gauge* gauge)
    void aio_copy_to_keep(aio_gauge* gauge, char* to, const char* source, size_t length,
                          size_t total)
    void aio_copy(char* to, const char* source, size_t length, size_t total)

cdef extern from "aiocomm/_engine/buffers/span.h" nogil:
    ctypedef struct aio_span:
        char* base
        size_t nbytes
        size_t start
        size_t run
        int ndim
        const ssize_t* shape
        const ssize_t* strides
    ctypedef struct aio_cursor:
        const aio_span* spans
        size_t count
        size_t offset
    void aio_span_flat(aio_span* span, const void* base, size_t nbytes)
    void aio_span_strided(aio_span* span, void* base, size_t nbytes, size_t itemsize, int ndim,
                          const ssize_t* shape, const ssize_t* strides)
    void aio_span_read(const aio_span* span, size_t offset, char* to, size_t length)
    void aio_span_write(const aio_span* span, size_t offset, const char* source, size_t length,
                        size_t total)
    void aio_span_bounds(const aio_span* span, size_t* low, size_t* high)
    const aio_span* aio_span_at(const aio_cursor* cursor, size_t offset)
    void aio_gather(const aio_cursor* cursor, char* to, size_t length)
    void aio_gather_for_peer(aio_gauge* gauge, const aio_cursor* cursor, char* to, size_t length)
    size_t aio_adjacent(const aio_cursor* cursor, size_t offset, const char** at)
