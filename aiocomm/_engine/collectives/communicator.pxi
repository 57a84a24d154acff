# The compiled base of Communicator. Its methods are documented in aiocomm/_fast.pyi.

cdef enum:
    LOOK_INTERVAL = MILLISECOND  # Looking for newcomers takes a system call.


cdef inline bint is_mapping(x) except -1:
    if cnp.PyArray_CheckExact(x) or is_builtin_value(x):
        return type(x) is dict
    return isinstance(x, collections.abc.Mapping)


cdef class CommunicatorBase:
    cdef inline bint usable(self) noexcept:
        return self._group is not None and self._engine.on_thread() and not self._group.closed

    def _is_usable(self):
        return self.usable()

    cdef inline Request renumbered(self, Request request):
        request.rewrite_errors_with(self._renumber)
        return request

    def send(self, data, dest, tag=0, *, complete="local"):
        if not self.usable():
            return self._detour(self.send, data, dest, tag, complete=complete)
        return self.renumbered(self._group.send(MESSAGES, data, dest, tag, complete))

    def recv(self, source, tag=0, *, mask=None):
        if not self.usable():
            return self._detour(self.recv, source, tag, mask=mask)
        return self.renumbered(self._group.receive(MESSAGES, RETURN_DATA, None, source, tag, mask))

    def recv_message(self, source, tag=0, *, mask=None):
        if not self.usable():
            return self._detour(self.recv_message, source, tag, mask=mask)
        return self.renumbered(
            self._group.receive(MESSAGES, RETURN_MESSAGE, None, source, tag, mask)
        )

    def recv_into(self, buffer, source, tag=0, *, mask=None):
        if not self.usable():
            return self._detour(self.recv_into, buffer, source, tag, mask=mask)
        return self.renumbered(
            self._group.receive(MESSAGES, FILL_BUFFER, buffer, source, tag, mask)
        )

    def probe(self, source, tag=0, *, mask=None):
        if not self.usable():
            return self._detour(self.probe, source, tag, mask=mask)
        return probe(self._group.mailbox(MESSAGES, source), tag, mask)

    def sendrecv(self, data, dest, source, tag=0, *, out=None):
        if not self.usable():
            return self._detour(self.sendrecv, data, dest, source, tag, out=out)
        if out is not None and dest is not None and source is not None:
            data = apart_from(data, out, self._group.engine.codec)
        return self.renumbered(start_sendrecv(self._group, data, dest, source, tag, out))

    def allreduce(self, x, op="sum", *, out=None):
        if not self.usable():
            return self._detour(self.allreduce, x, op, out=out)
        return self.combine(KIND_ALLREDUCE, x, op, 0, out)

    def reduce(self, x, root=0, op="sum", *, out=None):
        if not self.usable():
            return self._detour(self.reduce, x, root, op, out=out)
        return self.combine(KIND_REDUCE, x, op, self._group.check_rank(root, "root"), out)

    def reduce_scatter(self, x, op="sum", *, out=None):
        if not self.usable():
            return self._detour(self.reduce_scatter, x, op, out=out)
        return self.combine(KIND_REDUCE_SCATTER, x, op, 0, out)

    def scan(self, x, op="sum", *, out=None):
        if not self.usable():
            return self._detour(self.scan, x, op, out=out)
        return self.combine(KIND_SCAN, x, op, 0, out)

    cdef inline Request combine(self, int kind, x, op, int root, out):
        cdef Group group = self._group
        cdef Arithmetic arithmetic = Arithmetic.__new__(Arithmetic)
        if is_mapping(x) and (kind == KIND_ALLREDUCE or kind == KIND_REDUCE):
            return self._reduce_mapping(COLLECTIVES[kind], x, out, op, root)
        try:
            arithmetic.prepare(x, op, group.engine.codec)
            if kind == KIND_REDUCE_SCATTER:
                arithmetic.aim_at_part(out, group.rank, group.size)
            elif kind != KIND_REDUCE or group.rank == root:
                arithmetic.aim(out, arithmetic.array)
        except DeviceArrayError:
            return self._on_device(COLLECTIVES[kind], x, out, op, root)
        return self._executor.start_collective(kind, root, arithmetic, None)

    def broadcast(self, data=None, root=0, *, out=None):
        if not self.usable():
            return self._detour(self.broadcast, data, root, out=out)
        return self.exchange(KIND_BROADCAST, data, root, out)

    def allgather(self, data, *, out=None):
        if not self.usable():
            return self._detour(self.allgather, data, out=out)
        return self.exchange(KIND_ALLGATHER, data, 0, out)

    def gather(self, data, root=0, *, out=None):
        if not self.usable():
            return self._detour(self.gather, data, root, out=out)
        return self.exchange(KIND_GATHER, data, root, out)

    def scatter(self, items=None, root=0, *, out=None):
        if not self.usable():
            return self._detour(self.scatter, items, root, out=out)
        return self.exchange(KIND_SCATTER, items, root, out)

    def alltoall(self, items, *, out=None):
        if not self.usable():
            return self._detour(self.alltoall, items, out=out)
        return self.exchange(KIND_ALLTOALL, items, 0, out)

    cdef inline Request exchange(self, int kind, data, root, out):
        cdef Group group = self._group
        cdef int root_rank = group.check_rank(root, "root")
        cdef uint64_t limit = group.engine.budget.max_message_bytes
        cdef int codec = group.engine.codec
        cdef ExchangePlan plan
        if self._executor.is_one_host or group.size == 1:
            codec |= TRUSTS_PEER
        try:
            plan = new_exchange_plan(
                kind, group.rank, group.size, limit, data, root_rank, out, codec
            )
        except DeviceArrayError:
            return self._on_device(COLLECTIVES[kind], data, out, None, root_rank)
        return self._executor.start_collective(kind, root_rank, None, plan)

    def barrier(self):
        if not self.usable():
            return self._detour(self.barrier)
        return self._executor.start_collective(KIND_BARRIER, 0, None, None)

    def grow(self, count=None):
        if not self.usable():
            return self._detour(self.grow, count)
        if count is not None:
            return self._grow_by(count)
        cdef bint flag = False
        cdef uint64_t now = self._engine.recent_time()
        if now >= self.next_look:
            flag = critical_call(self._may_have_newcomers, ())
            self.next_look = 0 if flag else now + LOOK_INTERVAL
        return self._executor.start_grow(flag, self._admit)
