# The memory that a schedule's regions stand for in one collective, and the steps that work on it.


@cython.final
cdef class Workspace:
    def __cinit__(self, int size):
        self.size = size
        self.records = Records()
        self.spare = new_block(SPARE_BYTES)

    cdef inline void share(self, SharedSegment segment, PeerMemory peers) noexcept:
        self.segment, self.peers = segment, peers

    cdef inline void begin(self, Arithmetic arithmetic, ExchangePlan plan) noexcept:
        self.arithmetic, self.plan = arithmetic, plan

    cdef inline int load(self, Schedule schedule, size_t total) except -1:
        """Get ready to run `schedule` on each slice of `total` bytes."""
        self.schedule, self.total = schedule, total
        self.slices = self.slices_in_flight = 1
        self.written_bytes = total if self.plan is None else self.plan.landed_bytes
        if total > schedule.slice_bytes:
            self.slices = (total + schedule.slice_bytes - 1) // schedule.slice_bytes
            self.slices_in_flight = min(self.slices, schedule.depth + 1)
        cdef size_t needed = self.slices_in_flight * schedule.scratch_bytes
        if needed and (self.scratch is None or self.scratch.size < needed):
            self.scratch = new_block(needed)
        return 0

    cdef inline void end(self) noexcept:
        self.records.end()
        self.arithmetic = self.plan = None
        if self.scratch is not None and self.scratch.mapped:
            self.scratch = None  # to the spare blocks, which all communicators share

    cdef int locate(self, const Region* region, uint64_t slice, Place* place) except -1:
        cdef Space space = region.space
        cdef PyObject* operand = NULL
        cdef size_t total = self.total, part_start = 0, skipped = 0, held_from = 0, block
        cdef size_t start = slice * self.schedule.slice_bytes
        if space == Space.OUTGOING or space == Space.INCOMING:
            pieces = self.plan.outgoing if space == Space.OUTGOING else self.plan.incoming
            operand = <PyObject*>None if pieces is None else PyList_GET_ITEM(pieces, region.index)
            total = 0 if <object>operand is None else (<Operand>operand).nbytes
        elif space == Space.NOTHING:
            total = 0
        elif region.part >= 0:
            total = self.arithmetic.part(region.part, self.size, &part_start)
            if not region.holds_all_parts:
                part_start = 0
        place.length = min(self.schedule.slice_bytes, total - start) if start < total else 0
        if region.blocks > 1:
            block = round_up((place.length + region.blocks - 1) // region.blocks, ALIGNMENT)
            skipped, held_from = region.first * block, region.origin * block
            place.length = (
                min(region.count * block, place.length - skipped) if skipped < place.length else 0
            )
        place.offset = part_start + start + skipped
        skipped += region.place + part_start - held_from
        if space == Space.OWN_STAGE:
            place.data = self.segment.next_stage() + skipped
        elif space == Space.STAGE:
            place.data = self.segment.stage_of(region.index) + skipped
        elif place.length == 0:
            place.data, operand = self.spare.data, NULL
        elif space == Space.SCRATCH:
            skipped += slice % self.slices_in_flight * self.schedule.scratch_bytes
            place.data = self.scratch.data + skipped
        elif space == Space.PEER_INPUT:
            place.data = <char*>self.peers.inputs[region.index] + place.offset
        elif space == Space.RECORD:
            if self.records.size_of(region.index) != sizeof(CollectiveEnvelope) + self.total:
                raise ProtocolError("a rank sent an input of the wrong size")
            skipped += sizeof(CollectiveEnvelope)
            place.data = <char*>self.records.starts[region.index] + skipped
        else:
            if space == Space.INPUT:
                operand = <PyObject*>self.arithmetic.source
            elif space == Space.OUTPUT:
                operand = <PyObject*>self.arithmetic.target
            place.data = (<Operand>operand).flat(place.offset, place.length)
        place.operand = operand
        return 0

    cdef inline void read(self, const Place* place, size_t offset, char* to,
                          size_t length) noexcept:
        if place.data == NULL:
            (<Operand>place.operand).read(place.offset + offset, to, length)
        else:
            aio_copy(to, place.data + offset, length, 0)

    cdef inline void write(self, const Place* place, size_t offset, const char* source,
                           size_t length) noexcept:
        if place.data == NULL:
            (<Operand>place.operand).write(place.offset + offset, source, length, 0)
        elif place.data + offset != source:
            aio_copy(
                place.data + offset, source, length, self.written_bytes if place.operand else 0
            )

    # Each step returns how many bytes it has gone through.

    cdef ssize_t copy(self, const Step* step, uint64_t slice) except -1:
        cdef Place target, source
        cdef size_t length, part, done = 0
        self.locate(step.regions, slice, &target)
        self.locate(step.regions + 1, slice, &source)
        length = min(target.length, source.length)
        if source.data != NULL and step.regions[0].space == Space.OWN_STAGE:
            self.segment.copy_for_peers(target.data, source.data, length)
        elif source.data != NULL:
            self.write(&target, 0, source.data, length)
        elif target.operand == NULL:
            self.read(&source, 0, target.data, length)
        else:
            while done < length:
                part = min(length - done, <size_t>SPARE_BYTES)
                self.read(&source, done, self.spare.data, part)
                self.write(&target, done, self.spare.data, part)
                done += part
        return length

    cdef ssize_t fold(self, const Step* step, uint64_t slice) except -1:
        """The regions are the target, a second target or nothing, and the inputs."""
        cdef Reduction reduction = self.arithmetic.reduction
        cdef const void** inputs = self.schedule.fold_inputs
        cdef int index, count = step.region_count - 2, awkward_index = -1
        cdef int divisor = step.divisor if reduction.averages else 1
        cdef Place target, place, awkward
        cdef char* shown = NULL
        cdef size_t part, done = 0
        self.locate(step.regions, slice, &target)
        if target.length == 0:
            return 0
        if step.regions[1].space != Space.NOTHING:
            self.locate(step.regions + 1, slice, &place)
            shown = place.data
        for index in range(count):
            self.locate(step.regions + 2 + index, slice, &place)
            inputs[index] = place.data
            if place.data == NULL:
                awkward, awkward_index = place, index
        if awkward_index < 0 and target.data != NULL:
            part = target.length // reduction.itemsize
            if shown != NULL and self.segment.gauge.past_cache:
                reduction.fold(target.data, NULL, inputs, count, part, divisor)
                self.segment.copy_for_peers(shown, target.data, target.length)
            else:
                reduction.fold(target.data, shown, inputs, count, part, divisor)
            return count * target.length
        while done < target.length:
            part = min(target.length - done, <size_t>SPARE_BYTES)
            if awkward_index >= 0:
                self.read(&awkward, done, self.spare.data, part)
                inputs[awkward_index] = self.spare.data
            reduction.fold(
                self.spare.data, shown + done if shown else NULL, inputs, count,
                part // reduction.itemsize, divisor,
            )
            self.write(&target, done, self.spare.data, part)
            for index in range(count):
                inputs[index] = <const char*>inputs[index] + part
            done += part
        return count * target.length

    # Having the kernel copy straight from another rank.

    cdef bint expose(self, const Step* step) except -1:
        """Stage the address of a payload. Returns false if others cannot read it there."""
        cdef list pieces = self.plan.outgoing
        cdef Operand piece = None if pieces is None else pieces[step.regions[1].index]
        cdef uint64_t address = 0 if piece is None else <size_t>piece.flat(0, piece.nbytes)
        memcpy(self.segment.next_stage() + step.regions[0].place, &address, sizeof(address))
        self.peers.announce_identity()
        return piece is None or (address != 0 and not self.plan.overwrites_in_step)

    cdef ssize_t pull(self, const Step* step, uint64_t slice) except -2:
        """Returns -1 if the kernel would not copy."""
        cdef const Region* staged = step.regions + 1
        cdef Place target
        cdef uint64_t address
        cdef size_t part, done = 0
        cdef int process = self.peers.processes[staged.index]
        self.locate(step.regions, slice, &target)
        memcpy(&address, self.segment.stage_of(staged.index) + staged.place, sizeof(address))
        while done < target.length:
            part = target.length if target.data else min(target.length - done, <size_t>SPARE_BYTES)
            if <ssize_t>part != read_process_memory(
                process, address + target.offset + done,
                target.data if target.data else self.spare.data, part,
            ):
                return -1
            if target.data == NULL:
                self.write(&target, done, self.spare.data, part)
            done += part
        return done
