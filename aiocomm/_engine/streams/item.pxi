# One encoded item of a stream or a topic. Any number of peers can be sent the same one.


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Item:
    cdef inline void note_filled(self) noexcept:
        self.filling = None

    cdef bint copy_payload(self, Scheduler scheduler, bint may_pause) except -1:
        """Stop borrowing. With `may_pause`, it returns false when the turn's time is up first."""
        cdef Payload payload = self.payload
        cdef aio_cursor cursor = aio_cursor(payload.spans, payload.count, 0)
        cdef size_t part
        if self.copy is None:
            self.copy = new_block(payload.body_size)
        while self.copied < payload.body_size:
            part = min(payload.body_size - self.copied, <size_t>COPY_CHUNK)
            cursor.offset = payload.meta_size + self.copied
            aio_gather(&cursor, self.copy.data + self.copied, part)
            self.copied += part
            if scheduler.spend(part) and may_pause and self.copied < payload.body_size:
                return False
        drop_after_section(payload)
        self.payload = payload_like(payload, self.copy)
        self.is_borrowed = False
        return True


cdef inline Payload encode_on_host(data, int codec, bint may_attach):
    cdef aio_span span
    cdef Layout layout
    owner = acquire_to_send(data, &span, &layout, codec)
    return encode(data, owner, &span, &layout, codec, may_attach)


cdef Item encode_item(Scheduler scheduler, Pace pace, data, bint may_attach):
    cdef Item item = Item.__new__(Item)
    item.is_in_burst = pace.is_in_burst(scheduler)
    try:
        item.payload = encode_on_host(data, scheduler.codec, may_attach)
    except DeviceArrayError:
        pass
    if item.payload is None:
        staging = new_staging(scheduler.options)
        item.payload = encode_on_host(staging.source(data), scheduler.codec, may_attach)
        item.filling = when_filled(scheduler.loop, staging)
    item.payload.prepare_for_several_sends()
    item.size = item.payload.meta_size + item.payload.body_size
    item.is_borrowed = item.payload.body_size and type(data) is not bytes
    return item
