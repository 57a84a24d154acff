cdef enum:
    MAX_ARRAY_META = MiB
    WRITABLE_TENSOR = 2  # in the field of a reference that says whether it is writable

cdef tuple PLAIN_DESCRIPTIONS
cdef bytes MATRIX_MARK


@cython.final
cdef class Payload:
    cdef Layout layout
    cdef size_t meta_size, body_size
    cdef aio_span* spans  # the metadata, then the pieces of the body
    cdef size_t count, capacity
    cdef aio_span first_spans[2]
    cdef list owners
    cdef bint may_attach
    cdef list attachments  # shared blocks that go beside the message
    cdef bint has_references
    cdef Payload uncopied  # goes instead, if the link turns out to take attachments

    cdef inline size_t add(self, aio_span* span, owner) except? 0
    cdef size_t add_at(self, size_t offset, aio_span* span, owner) except? 0
    cdef int seal(self, bytes meta) except -1
    cdef inline void forget_attachments(self) noexcept
    cdef int prepare_for_several_sends(self) except -1


@cython.final
cdef class Encoder(Packer):
    cdef Payload payload
    cdef bint pickles
    cdef list steps  # from the data down to what could not be written

    cdef inline int write(self, item, int depth) except -1
    cdef int write_or_pickle(self, item, int depth) except -1
    cdef int write_other(self, item, int depth) except -1
    cdef int write_instance(self, kind, item, int depth) except -1
    cdef inline int write_kind(self, kind) except -1
    cdef int write_fields(self, kind, tuple fields, item, int depth) except -1
    cdef int write_state(self, kind, state, int depth) except -1
    cdef int write_list(self, list items, int depth) except -1
    cdef int write_tuple(self, tuple items, int depth) except -1
    cdef int write_dict(self, dict mapping, int depth) except -1
    cdef int note_step(self, step) except -1
    cdef int write_joined(self, pieces) except -1
    cdef int write_reference(self, reference) except -1
    cdef bint write_buffer(self, item) except -1


cdef Payload payload_like(Payload original, Block body)
cdef bint needs_no_meta(owner, Layout* layout) noexcept
cdef Payload encode(data, owner, aio_span* span, Layout* layout, int codec, bint may_attach=*)
