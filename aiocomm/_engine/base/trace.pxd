cpdef enum SpanKind:
    SPAN_COLLECTIVE, SPAN_CALL, SPAN_HANDLER, SPAN_SEND, SPAN_RECEIVE

cdef enum:
    LEAST_TRACED_MESSAGE = 64 * KiB + 1
    SPAN_NAME_BYTES = 46

cdef struct TraceSpan:  # aiocomm/launch/trace_log.py reads the same layout
    uint64_t start, end  # the end is 0 until there is one
    uint64_t worker, peer  # their uids
    uint64_t number  # which pairs a send with its receive, and a call with its handler
    uint64_t size
    uint8_t kind, state
    char name[SPAN_NAME_BYTES]

cdef TraceSpan* trace_spans  # NULL unless this process is traced

cdef uint64_t open_span(SpanKind kind, str name, uint64_t start, uint64_t worker, uint64_t peer,
                        uint64_t number, uint64_t size) except 0
cdef void close_span(uint64_t span, uint8_t state) noexcept
cdef void set_span_peer(uint64_t span, uint64_t peer) noexcept
