# The messages that a schedule's steps send and receive.
#
# A message's tag is made from the signature of its collective, so ranks that differ in their calls
# never receive each other's data.


@cython.final
cdef class StepMessage:
    cdef char* room_for(self, size_t size) except NULL:
        if self.room is None or self.room.size < size:
            self.room = new_block(size)
        return self.room.data


@cython.final
cdef class StepMessages:
    """Has a slot for each message of each slice that may be in flight."""

    def __cinit__(self, Group group, Workspace workspace):
        self.group = group
        self.workspace = workspace
        self.slots = []

    cdef inline int load(self) except -1:
        cdef Workspace workspace = self.workspace
        self.used = max(self.used, workspace.schedule.messages * workspace.slices_in_flight)
        while <size_t>PyList_GET_SIZE(self.slots) < self.used:
            self.slots.append(StepMessage.__new__(StepMessage))
        return 0

    cdef inline StepMessage slot(self, size_t number, uint64_t slice):
        cdef Workspace workspace = self.workspace
        number += slice % workspace.slices_in_flight * workspace.schedule.messages
        return <StepMessage>PyList_GET_ITEM(self.slots, number)

    cdef ssize_t send(self, const Step* step, uint64_t slice, uint64_t digest) except -1:
        cdef Workspace workspace = self.workspace
        cdef StepMessage message = self.slot(step.message, slice)
        cdef Place place
        cdef size_t index, size = 0
        cdef char* data
        if step.action == Action.SEND_RECORDS:
            for index in range(step.record_count):
                size += workspace.records.size_of(step.records[index])
            data, size = message.room_for(size), 0
            for index in range(step.record_count):
                size += workspace.records.write(step.records[index], data + size)
        else:
            workspace.locate(step.regions, slice, &place)
            data, size = place.data, place.length
            if size == 0 and workspace.plan is not None:
                return 0
            if data == NULL or (workspace.plan is not None and workspace.plan.overwrites_in_step):
                data = message.room_for(size)
                workspace.read(&place, 0, data, size)
        cdef aio_span span
        aio_span_flat(&span, data, size)
        cdef Route route = self.group.find_route(step.peer)
        message.step = step
        message.operation = route.channel.sender.send_encoded(
            route.first_context + COLLECTIVE, digest + step.channel, 0, None, b"", span,
            Layout(FORMAT_BYTES, 0, 0), None,
        )
        return size

    cdef int receive(self, const Step* step, uint64_t slice, uint64_t digest) except -1:
        cdef StepMessage message = self.slot(step.message, slice)
        cdef char* data = NULL
        if step.action == Action.RECEIVE:
            self.workspace.locate(step.regions, slice, &message.place)
            if message.place.length == 0 and self.workspace.plan is not None:
                return 0
            data = message.place.data
            if data == NULL:
                data = message.room_for(message.place.length)
        cdef Mailbox mailbox = self.group.mailbox(COLLECTIVE, step.peer)
        message.step = step
        message.operation = post_receive(mailbox, digest + step.channel, data, message.place.length)
        if message.operation.state == PENDING:
            self.group.scheduler.activate(message.operation.source())
        return 0

    cdef bint arrived_or_wait(self, const Step* step, uint64_t slice, Operation waiter) except -1:
        """Whether the messages that `step` waits for are done. If not, `waiter` is run later."""
        cdef StepMessage message
        cdef Operation operation
        cdef size_t number
        for number in range(step.message, step.message + step.messages):
            message = self.slot(number, slice)
            operation = message.operation
            if operation is None:
                continue
            if operation.state == PENDING:
                operation.set_waiter(waiter)
                self.awaited = operation.source()
                self.group.scheduler.activate(self.awaited)
                return False
            if operation.state != FINISHED:
                raise fresh_copy(operation.outcome)
            message.operation = None
            if isinstance(operation, Receive):
                self.take(message, <Receive>operation)
        return True

    cdef int take(self, StepMessage message, Receive receive) except -1:
        cdef size_t size = receive.message.body_size
        result = receive.claim()
        receive.recycle()
        if message.step.action == Action.RECEIVE_RECORDS:
            return self.workspace.records.unpack(result, message.step)
        if size != message.place.length:
            raise ProtocolError(f"rank {message.step.peer} sent less than it had announced")
        if message.place.data == NULL:
            self.workspace.write(&message.place, 0, message.room.data, size)
        return 0

    cdef int end(self) except -1:
        """Cancel whatever is under way, so that nothing uses the collective's memory any more."""
        cdef StepMessage message
        cdef Operation operation
        self.awaited = None
        while self.used:
            self.used -= 1
            message = <StepMessage>PyList_GET_ITEM(self.slots, self.used)
            operation, message.operation = message.operation, None
            if operation is not None:
                operation.set_waiter(None)
                operation.cancel()
            if message.room is not None and message.room.size > 2 * SPARE_BYTES:
                message.room = None
        return 0
