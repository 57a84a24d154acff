# The collectives that only move data: what a rank puts in, and where what it gets goes.


class Places(tuple):
    """An `out` that is a separate array for each rank's data."""


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ExchangePlan:
    """`payloads` has one for each rank (or None), or a single one that is for all of them.

    Once the sizes are known, each source rank gets a receive buffer, its Landing.
    """

    def __init__(self, str name, int rank, int size, uint64_t limit, data, int root, out,
                 int codec=0):
        self.prepare(COLLECTIVES.index(name), rank, size, limit, data, root, out, codec)

    cdef int prepare(self, int kind, int rank, int size, uint64_t limit, data, int root,
                     out, int codec) except -1:
        self.kind, self.rank, self.size, self.limit, self.root = kind, rank, size, limit, root
        self.source_count, self.codec = size, codec
        if kind == KIND_BROADCAST or kind == KIND_SCATTER:
            self.first_source, self.source_count = root, 1
        if kind == KIND_BROADCAST:
            if rank == root and (out is None or data is None or data is out):
                self.own_data = data = out if data is None else data
                self.source_count, out = 0, None
            self.payloads = [new_payload(data, limit, codec) if rank == root else None]
        elif kind == KIND_GATHER:
            self.payloads = [None] * size
            self.payloads[root] = new_payload(data, limit, codec)
            if rank != root:
                self.source_count, out = 0, None
        elif kind == KIND_ALLTOALL or (kind == KIND_SCATTER and rank == root):
            self.payloads = self.wrap_each(data)
        elif kind == KIND_SCATTER:
            self.payloads = [None] * size
        else:
            self.payloads = [new_payload(data, limit, codec)]
        self.out = out
        if out is None:
            return 0
        if cnp.PyArray_CheckExact(out) or type(out) is not Places:
            self.buffer = operand_for(out, True) or Operand(out)  # which says why it has no bytes
            return 0
        self.places = [Operand(place) for place in out]
        return self.check_places_apart()

    @property
    def name(self):
        return COLLECTIVES[self.kind]

    @property
    def sources(self):
        return range(self.first_source, self.first_source + self.source_count)

    cdef int check_places_apart(self) except -1:
        cdef Operand place, other
        cdef Py_ssize_t rank, earlier
        for rank, place in enumerate(self.places):
            for earlier in range(rank):
                other = self.places[earlier]
                if place.may_overlap(other) and np.shares_memory(place.owner, other.owner):
                    raise ValueError(
                        f"the outputs for ranks {earlier} and {rank} share memory; pass a "
                        "separate one for each rank"
                    )
        return 0

    cdef list wrap_each(self, items):
        cdef int rank
        as_array(items)  # one in device memory is staged whole
        if type(items) is not list and not cnp.PyArray_CheckExact(items) and (
            isinstance(items, (collections.abc.Mapping, collections.abc.Set, str, bytes))
            or not hasattr(items, "__len__")
        ):
            raise TypeError(f"items must be a list or an array, not a {type(items).__name__}")
        if len(items) != self.size:
            raise ValueError(
                f"items must have one entry for each of the {self.size} ranks, not {len(items)}; "
                "numpy.array_split cuts an array into that many"
            )
        rows = self.wrap_rows(<cnp.ndarray>items) if cnp.PyArray_CheckExact(items) else None
        return rows or [
            new_payload(items[rank], self.limit, self.codec) for rank in range(self.size)
        ]

    cdef list wrap_rows(self, cnp.ndarray table):
        """The rows of a plain matrix, without making an array of each. None for any other array."""
        cdef aio_span span
        cdef Layout layout
        cdef int rank
        if cnp.PyArray_NDIM(table) != 2:
            return None
        acquire_array(table, &span, &layout)
        if span.ndim or layout.flags or layout.format < FORMAT_PLAIN:
            return None
        cdef size_t row = span.nbytes // self.size
        return [
            payload_of_bytes(operand_at(table, span.base + rank * row, row), layout.format,
                             self.limit)
            for rank in range(self.size)
        ]

    cdef inline CollectivePayload own_payload(self):
        """The one that this rank has for itself, if any."""
        cdef int index = self.rank if PyList_GET_SIZE(self.payloads) > 1 else 0
        return <CollectivePayload>PyList_GET_ITEM(self.payloads, index)

    cdef size_t longest_rest(self, size_t riding_bytes) noexcept:
        """The most that any of this rank's payloads has beyond what rides."""
        cdef CollectivePayload payload
        cdef size_t index, longest = 0
        for index in range(<size_t>PyList_GET_SIZE(self.payloads)):
            payload = <CollectivePayload>PyList_GET_ITEM(self.payloads, index)
            if payload is not None:
                longest = max(
                    longest, payload.contents.nbytes - carried_bytes(&payload.header, riding_bytes)
                )
        return longest

    # Finding room for what comes.

    def allocate_incoming(self, list envelopes):
        """Take an envelope from each of `sources`, and return a receive buffer for each."""
        self.landings, self.landed_bytes = [], 0
        for envelope in envelopes:
            if <size_t>len(<bytes?>envelope) < sizeof(CollectiveEnvelope):
                raise ProtocolError("a rank sent an envelope that is cut short")
            self.add_landing(<CollectiveEnvelope*>PyBytes_AS_STRING(envelope))
        self.complete_landings()
        return [(<Landing>landing).contents for landing in self.landings]

    cdef int add_landing(self, const CollectiveEnvelope* envelope) except -1:
        cdef int source = self.first_source + PyList_GET_SIZE(self.landings)
        cdef Landing landing
        cdef Operand place
        if self.places is None:
            landing = new_landing(envelope, self.limit, self.buffer, self.landed_bytes)
        else:
            place = self.places[source]
            landing = new_landing(envelope, self.limit, place, 0)
            if landing.envelope.body_size != place.nbytes:
                raise MismatchError(
                    f"rank {source} passed {landing.envelope.body_size} bytes, and their place on "
                    f"rank {self.rank} has {place.nbytes}; the two must agree"
                )
        self.landed_bytes += landing.envelope.body_size
        self.landings.append(landing)
        return 0

    cdef int complete_landings(self) except -1:
        """Check that they fill `out`, and copy the payloads that filling it would overwrite."""
        cdef CollectivePayload payload
        cdef int index, source
        if self.buffer is not None and self.landed_bytes != self.buffer.nbytes:
            raise MismatchError(
                f"out has {self.buffer.nbytes} bytes, and the ranks passed {self.landed_bytes} for "
                "it; give it the size of the result, or leave it out"
            )
        for index, payload in enumerate(self.payloads):
            if payload is None or not self.is_overwritten(payload.contents):
                continue
            source = index if len(self.payloads) > 1 else self.rank
            if 0 <= source - self.first_source < self.source_count and (
                payload.contents.is_same_memory(
                    (<Landing>self.landings[source - self.first_source]).contents
                )
            ):
                self.overwrites_in_step |= source != self.rank
            else:
                payload.copy_contents()
        return 0

    cdef bint is_overwritten(self, Operand piece) except -1:
        if self.places is None:
            return self.buffer is not None and piece.may_overlap(self.buffer)
        return any([piece.may_overlap(place) for place in self.places])

    # Taking what has come.

    cdef int land(self, const char** records, size_t riding_bytes) except -1:
        """Take each other source's record, which is its envelope and what rides with it."""
        cdef CollectivePayload payload, own = self.own_payload()
        cdef Landing landing
        cdef size_t carried
        cdef int source, index
        if self.land_plainly(records, riding_bytes):
            return 0
        self.landings = []
        for source in range(self.first_source, self.first_source + self.source_count):
            self.add_landing(
                &own.header if source == self.rank else <CollectiveEnvelope*>records[source]
            )
        self.complete_landings()
        self.incoming = [None] * self.size
        for source, landing in enumerate(self.landings, self.first_source):
            carried = carried_bytes(&landing.envelope, riding_bytes)
            if source == self.rank:
                landing.contents.copy_range(own.contents, 0, carried, 0)
            else:
                landing.contents.write(0, records[source] + sizeof(CollectiveEnvelope), carried, 0)
            self.incoming[source] = self.rest_of(landing.contents, carried)
        self.outgoing = [None] * len(self.payloads)
        for index, payload in enumerate(self.payloads):
            if payload is not None:
                carried = carried_bytes(&payload.header, riding_bytes)
                self.outgoing[index] = self.rest_of(payload.contents, carried)
        return 0

    cdef bint land_plainly(self, const char** records, size_t riding_bytes) except -1:
        """The usual small case, with no Landing: everything has ridden, and is of `out`'s dtype."""
        cdef CollectivePayload own = self.own_payload()
        cdef CollectiveEnvelope envelope
        cdef Operand buffer = self.buffer
        cdef size_t each, offset = 0
        cdef int source, end = self.first_source + self.source_count
        if self.longest_rest(riding_bytes) or (buffer is None and self.source_count):
            return False
        if self.source_count == 0:
            return True
        each = buffer.nbytes // self.source_count
        if each * self.source_count != buffer.nbytes or each > self.limit:
            return False
        for source in range(self.first_source, end):
            memcpy(
                &envelope, <const char*>&own.header if source == self.rank else records[source],
                sizeof(envelope),
            )
            if envelope.meta_size or not riding_bytes >= envelope.body_size == each or (
                not is_plainly_like(&envelope.layout, &buffer.layout)
            ):
                return False
        if self.first_source <= self.rank < end and each:
            # First, since the others' data may overwrite it. What they need of it has left.
            data = own.contents.flat(0, each)
            place = buffer.flat((self.rank - self.first_source) * each, each)
            if data == NULL or place == NULL:
                return False
            memmove(place, data, each)
        for source in range(self.first_source, end):
            if source != self.rank:
                buffer.write(offset, records[source] + sizeof(envelope), each, 0)
            offset += each
        return True

    cdef Operand rest_of(self, Operand contents, size_t carried):
        if carried == contents.nbytes:
            return None
        self.longest = max(self.longest, contents.nbytes - carried)
        return contents.part(carried, contents.nbytes) if carried else contents

    cpdef result(self):
        values = self.landings and [(<Landing>each).result(self.codec) for each in self.landings]
        if self.buffer is not None:
            self.buffer.check_unmoved()
            return self.out
        if self.places is not None:
            for place in self.places:
                (<Operand>place).check_unmoved()
            return self.out
        if not values:
            return self.own_data
        return values[0] if self.kind == KIND_BROADCAST or self.kind == KIND_SCATTER else values


cdef inline ExchangePlan new_exchange_plan(int kind, int rank, int size, uint64_t limit, data,
                                           int root, out, int codec):
    cdef ExchangePlan plan = ExchangePlan.__new__(ExchangePlan)
    plan.prepare(kind, rank, size, limit, data, root, out, codec)
    return plan
