# A record is a payload's envelope, and as much of the payload as rides with it. Ranks pass records
# on without knowing their sizes in advance, so one schedule moves small data of any kind.


@cython.final
cdef class Records:
    """This rank's own payloads have the numbers from -1 down, and other ranks' those from 0 up."""

    def __cinit__(self):
        self.bundles = []

    cdef inline int begin(self, Schedule schedule, list payloads) except -1:
        if self.table is None or self.table.size < schedule.records * sizeof(char*):
            self.table = new_block(schedule.records * sizeof(char*))
            self.starts = <const char**>self.table.data
        self.payloads = payloads
        self.riding_bytes = schedule.riding_bytes
        return 0

    cdef inline void end(self) noexcept:
        self.payloads = None
        if PyList_GET_SIZE(self.bundles):
            self.bundles.clear()

    cdef inline size_t size_of(self, int number) noexcept:
        cdef CollectiveEnvelope envelope
        if number < 0:
            envelope = (<CollectivePayload>PyList_GET_ITEM(self.payloads, -1 - number)).header
        else:
            memcpy(&envelope, self.starts[number], sizeof(envelope))
        return sizeof(envelope) + carried_bytes(&envelope, self.riding_bytes)

    cdef size_t write(self, int number, char* to) noexcept:
        """Returns its size."""
        cdef size_t size = self.size_of(number)
        if number >= 0:
            aio_copy(to, self.starts[number], size, 0)
            return size
        payload = <CollectivePayload>PyList_GET_ITEM(self.payloads, -1 - number)
        memcpy(to, &payload.header, sizeof(CollectiveEnvelope))
        payload.contents.read(0, to + sizeof(CollectiveEnvelope), size - sizeof(CollectiveEnvelope))
        return size

    cdef inline void show(self, int number, char* to, SharedSegment segment) noexcept:
        """Write one of this rank's own into its stage."""
        payload = <CollectivePayload>PyList_GET_ITEM(self.payloads, -1 - number)
        cdef size_t carried = carried_bytes(&payload.header, self.riding_bytes)
        cdef char* data = payload.contents.flat(0, carried)
        if data == NULL:
            self.write(number, to)
            return
        # The envelope is last, since it may share its cache line with the note that others poll.
        segment.copy_for_peers(to + sizeof(CollectiveEnvelope), data, carried)
        memcpy(to, &payload.header, sizeof(CollectiveEnvelope))

    cdef inline void find_at(self, int number, const char* start) noexcept:
        self.starts[number] = start

    cdef int unpack(self, bytes bundle, const Step* step) except -1:
        """Find the records that `step` has received."""
        cdef size_t index, offset = 0, size = len(bundle)
        self.bundles.append(bundle)
        for index in range(step.record_count):
            if offset + sizeof(CollectiveEnvelope) > size:
                raise ProtocolError("a rank sent fewer records than the collective has")
            self.starts[step.records[index]] = PyBytes_AS_STRING(bundle) + offset
            offset += self.size_of(step.records[index])
        if offset != size:
            raise ProtocolError("a rank sent records of the wrong size")
        return 0
