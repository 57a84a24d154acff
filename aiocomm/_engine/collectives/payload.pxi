# Any sendable data as an envelope and a run of bytes, which a collective may move in pieces.

ENVELOPE_BYTES = sizeof(CollectiveEnvelope)


cdef inline size_t carried_bytes(const CollectiveEnvelope* envelope, size_t riding_bytes) noexcept:
    """How much of a payload rides with its envelope: all, just the metadata, or nothing."""
    if envelope.meta_size > riding_bytes:
        return 0
    if envelope.body_size > riding_bytes - envelope.meta_size:
        return envelope.meta_size
    return envelope.meta_size + envelope.body_size


cdef inline bint is_plainly_like(const Layout* theirs, const Layout* ours) noexcept:
    """Whether both hold the same ordinary dtype, in the same byte order."""
    return theirs.format == ours.format >= FORMAT_PLAIN and not (
        (theirs.flags ^ ours.flags) & FLAG_SWAPPED
    )


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class CollectivePayload:
    @property
    def envelope(self):
        return PyBytes_FromStringAndSize(<char*>&self.header, sizeof(CollectiveEnvelope))

    cdef int copy_contents(self) except -1:
        """Stop depending on the user's memory."""
        cdef Operand duplicate = Operand(new_block(self.contents.nbytes))
        duplicate.copy_from(self.contents)
        self.contents = duplicate
        return 0


cdef CollectivePayload payload_of_bytes(Operand contents, uint16_t format, uint64_t limit):
    """A payload with no metadata."""
    if contents.nbytes > limit:
        raise LimitError(
            f"data of {contents.nbytes} bytes passes max_message_bytes ({limit}); split it, "
            "or raise the option on every rank"
        )
    cdef CollectivePayload payload = CollectivePayload.__new__(CollectivePayload)
    payload.header.body_size = contents.nbytes
    payload.header.layout.format = format
    payload.contents = contents
    return payload


cdef CollectivePayload new_payload(data, uint64_t limit, int codec):
    cdef aio_span span
    cdef Layout layout
    owner = acquire_to_send(data, &span, &layout, codec)
    if owner is not None and not (span.ndim or layout.flags) and needs_no_meta(owner, &layout):
        return payload_of_bytes(operand_at(owner, span.base, span.nbytes), layout.format, limit)
    cdef Payload encoded = encode(data, owner, &span, &layout, codec)
    cdef CollectivePayload payload = payload_of_bytes(
        operand_of_payload(encoded), encoded.layout.format, limit
    )
    payload.header.meta_size, payload.header.body_size = encoded.meta_size, encoded.body_size
    payload.header.layout.flags = encoded.layout.flags
    payload.header.layout.fingerprint = encoded.layout.fingerprint
    return payload


cdef Landing new_landing(const CollectiveEnvelope* envelope, uint64_t limit, Operand out,
                         size_t offset):
    """Room for the payload that `envelope` describes: new memory, or `out` from `offset` on."""
    cdef Landing landing = Landing.__new__(Landing)
    memcpy(&landing.envelope, envelope, sizeof(CollectiveEnvelope))
    envelope = &landing.envelope
    if envelope.body_size > limit or envelope.meta_size > limit - envelope.body_size:
        raise LimitError(f"a rank's data passes max_message_bytes ({limit}); raise the option")
    if envelope.layout.format >= FORMAT_PLAIN + len(PLAIN_DTYPES):
        raise ProtocolError("a rank sent data of an unknown format")
    landing.contents = landing.allocate() if out is None else landing.fit(out, offset)
    if envelope.meta_size:
        landing.meta = PyBytes_FromStringAndSize(NULL, envelope.meta_size)
        landing.contents.prepend(landing.meta)
    return landing


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Landing:
    cdef Operand allocate(self):
        cdef size_t size = self.envelope.body_size
        if self.envelope.layout.format == FORMAT_BYTES:
            self.storage = PyBytes_FromStringAndSize(NULL, size)
            return operand_at(self.storage, PyBytes_AS_STRING(self.storage), size)
        self.storage = new_block(size)
        return operand_at(self.storage, (<Block>self.storage).data, size)

    cdef Operand fit(self, Operand out, size_t offset):
        cdef Layout theirs = self.envelope.layout
        cdef bint typed = not (is_raw(theirs.format) or is_raw(out.layout.format))
        if theirs.format == FORMAT_STRUCTURE:
            raise MismatchError("out cannot hold the structured data a rank passed; leave it out")
        if typed and (theirs.format, theirs.fingerprint) != (
            out.layout.format, out.layout.fingerprint
        ):
            raise MismatchError(
                f"a rank passed {describe_format(theirs.format)}, and out holds {out.owner.dtype}"
            )
        if typed and (theirs.flags ^ out.layout.flags) & FLAG_SWAPPED:
            self.late_swap = swap_unit(out.owner.dtype)
        return out.part(offset, self.envelope.body_size)

    cdef object result(self, int codec):
        """The data, or None if it went to `out`. Call it once, when nothing more is forwarded."""
        cdef Layout layout = self.envelope.layout
        if self.late_swap:
            body = self.contents.part(self.envelope.meta_size, self.envelope.body_size)
            body.swap_in_place(self.late_swap)
        if self.storage is None or layout.format == FORMAT_BYTES:
            return self.storage
        return decode(layout.format, layout.flags, self.meta, <Block>self.storage, codec)
