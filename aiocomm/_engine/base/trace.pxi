# Records spans for `aiocomm run --trace`, in a ring that the launcher can read after any death.
#
# The ring's first slot holds the count of all spans so far. The GIL keeps threads apart.

trace_spans = NULL
cdef uint64_t* trace_count
cdef uint64_t trace_capacity
cdef object trace_memory


def trace_into(memory):
    """From now on, record into the writable buffer `memory`, or with None, nowhere."""
    global trace_spans, trace_count, trace_capacity, trace_memory
    trace_spans = NULL
    trace_memory = None if memory is None else memoryview(memory)
    if memory is not None:
        trace_count = <uint64_t*>PyMemoryView_GET_BUFFER(trace_memory).buf
        trace_capacity = len(trace_memory) // sizeof(TraceSpan) - 1
        trace_spans = <TraceSpan*>trace_count + 1


cdef uint64_t open_span(SpanKind kind, str name, uint64_t start, uint64_t worker, uint64_t peer,
                        uint64_t number, uint64_t size) except 0:
    """Returns the span's handle."""
    cdef bytes text = name.encode("utf-8", "replace")
    cdef TraceSpan* span = trace_spans + trace_count[0] % trace_capacity
    memset(span, 0, sizeof(TraceSpan))
    span.kind, span.start, span.worker, span.peer = kind, start, worker, peer
    span.number, span.size = number, size
    memcpy(span.name, PyBytes_AS_STRING(text), min(len(text), <Py_ssize_t>SPAN_NAME_BYTES))
    aio_fence()  # A process that is killed here must not leave half a span in the count.
    trace_count[0] += 1
    return trace_count[0]


cdef inline TraceSpan* span_if_kept(uint64_t span) noexcept:
    if trace_spans == NULL or trace_count[0] - span >= trace_capacity:
        return NULL
    return trace_spans + (span - 1) % trace_capacity


cdef void close_span(uint64_t span, uint8_t state) noexcept:
    cdef TraceSpan* kept = span_if_kept(span)
    if kept != NULL:
        kept.state, kept.end = state, aio_now()


cdef void set_span_peer(uint64_t span, uint64_t peer) noexcept:
    cdef TraceSpan* kept = span_if_kept(span)
    if kept != NULL:
        kept.peer = peer
