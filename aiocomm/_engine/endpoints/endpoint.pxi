# The compiled base of Endpoint. Its methods are documented in aiocomm/_fast.pyi.


cdef class EndpointBase(ReceiveBase):
    def __init__(self, Engine engine not None, Link link not None, str peer_name):
        self._engine = engine
        self.channel = Channel(engine, self, peer_name)
        self.sender = self.channel.sender
        self.mailbox = self.channel.receiver.mailbox_for(CONTEXT_MESSAGES)
        self._copy_regions = {}
        self._atomic_regions = {}
        self._attach(link)

    def send(self, data, tag=0, *, complete="local"):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.send, (data, tag), {"complete": complete})
        self.check_open()
        return self.sender.send(CONTEXT_MESSAGES, data, tag, complete)

    def send_nowait(self, data, tag=0):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.send_nowait, (data, tag))
        self.check_open()
        self.sender.send_now(CONTEXT_MESSAGES, data, tag)

    def flush(self):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.flush)
        self.check_not_closed()
        return self.sender.flushes.start(True)

    cdef inline int check_not_closed(self) except -1:
        if self.sender.peer.refusal is not None:
            raise fresh_copy(self.sender.peer.refusal)
        return 0

    def call(self, name, /, *args, **kwargs):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.call, (name, *args), kwargs)
        self.check_open()
        place = find_upload(args, kwargs)
        if place is not None:
            return self.channel.streaming_caller.call(name, ONE_RESULT, args, kwargs, place)
        return self.channel.caller.call(name, args, kwargs, False)

    def stream(self, name, /, *args, **kwargs):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.stream, (name, *args), kwargs)
        self.check_open()
        place = find_upload(args, kwargs)
        return self.channel.streaming_caller.call(name, MANY_RESULTS, args, kwargs, place)

    def subscribe(self, name, when_slow="wait"):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.subscribe, (name, when_slow))
        self.check_open()
        choice = when_slow.strip().lower() if isinstance(when_slow, str) else None
        if choice != WAIT_WHEN_SLOW and choice != SKIP_WHEN_SLOW:
            raise ValueError(f'when_slow must be "wait" or "skip", not {when_slow!r}')
        return self.channel.streaming_caller.call(name, choice, (), None, None)

    def put(self, data, key, offset=0):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.put, (data, key, offset))
        self.check_not_closed()
        cdef Operand source = remote_operand(data, False)
        cdef size_t start = parse_bits(offset, "byte offset")
        cdef RegionView region = open_region(self.sender, self._copy_regions, key)
        if region is not None and region.allows_inline(start, source.nbytes, True):
            region.put(start, source)
            return new_request(self._engine, None)
        key = parse_key(key)
        return start_access(self.sender, self._reach("rma").put(source, key, start), "put", False)

    def get(self, buffer, key, offset=0):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.get, (buffer, key, offset))
        self.check_not_closed()
        cdef Operand target = remote_operand(buffer, True)
        cdef size_t start = parse_bits(offset, "byte offset")
        cdef RegionView region = open_region(self.sender, self._copy_regions, key)
        if region is not None and region.allows_inline(start, target.nbytes, False):
            region.get(start, target)
            return new_request(self._engine, None)
        key = parse_key(key)
        return start_access(self.sender, self._reach("rma").get(target, key, start), "get", False)

    def atomic(self, key, op, operand, offset=0, compare=None):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(self.atomic, (key, op, operand, offset, compare))
        self.check_not_closed()
        cdef Atomic atomic = Atomic.__new__(Atomic, op, operand, compare)
        cdef size_t start = parse_bits(offset, "byte offset")
        cdef RegionView region = open_region(self.sender, self._atomic_regions, key)
        if region is not None and region.allows_inline_atomic(start, atomic):
            old = atomic.shaped(region.fetch(start, atomic))
            return new_request(self._engine, ended_operation(self._engine, FINISHED, old))
        key = parse_key(key)
        steps = self._reach("atomics").atomic(atomic, key, start)
        return start_access(self.sender, steps, "atomic", False)

    def atomic_nowait(self, key, op, operand, offset=0, complete="local"):
        if not self._engine.on_thread():
            return self._engine.call_on_thread(
                self.atomic_nowait, (key, op, operand, offset, complete)
            )
        self.check_not_closed()
        cdef uint8_t ack = parse_completion(complete)
        if ack == FLAG_ACK_MATCH:
            raise ValueError('no receive matches an atomic; complete is "local" or "delivered"')
        cdef Atomic atomic = Atomic.__new__(Atomic, op, operand, None)
        cdef size_t start = parse_bits(offset, "byte offset")
        cdef RegionView region = open_region(self.sender, self._atomic_regions, key)
        if region is not None and region.allows_inline_atomic(start, atomic):
            region.fetch(start, atomic)
            return
        key = parse_key(key)
        memory = self._reach("atomics")
        memory.check_nowait(ack != 0)
        atomic.copy_operand()
        start_access(self.sender, memory.atomic(atomic, key, start), "atomic", True).release()

    # The connection's state, for aiocomm/core.

    @property
    def _peer_name(self):
        return self.channel.peer.name

    @_peer_name.setter
    def _peer_name(self, str name not None):
        self.channel.peer.set_name(name)

    @property
    def _job_rank(self):
        return self.channel.peer.job_rank

    @_job_rank.setter
    def _job_rank(self, rank):
        self.channel.peer.set_job_rank(rank)

    @property
    def _link(self):
        return self.channel.peer.link

    @property
    def _is_refusing(self):
        return self.channel.peer.refusal is not None

    @property
    def _closed_here(self):
        return self.channel.peer.closed_here

    @property
    def _max_message_bytes(self):
        return self.sender.max_message_bytes

    @property
    def _send_error(self):
        return self.sender.error

    @property
    def _receive_error(self):
        return self.channel.receiver.error

    @property
    def _unread_messages(self):
        return self.channel.receiver.window.unread_messages

    @property
    def _queued_sends(self):
        return len(self.sender.queued_sends())

    @property
    def _memory_backlog(self):
        return self.sender.flushes.memory_backlog

    def _expect_answer_within(self, uint64_t nanoseconds):
        self.channel.peer.scheduler.patience.widen_window(nanoseconds)

    def _counters(self):
        cdef Receiver receiver = self.channel.receiver
        cdef Link link = self.channel.peer.link
        return {
            "messages_sent": self.sender.messages_sent,
            "bytes_sent": self.sender.bytes_sent,
            "messages_received": receiver.messages_received,
            "bytes_received": receiver.bytes_received,
            "queued_sends": self._queued_sends,
            "unread_messages": receiver.window.unread_messages,
            "unread_bytes": receiver.window.unread,
            "staging_copies": link.staging_copies,
            "retries": link.retries,
        }

    # Opening the connection.

    def _learn_message_limit(self, limit):
        self.sender.set_message_limit(min(limit, self._engine.budget.max_message_bytes))

    def _learn_that_cores_are_busy(self):
        self.sender.note_other_work()

    def _learn_that_peer_picks_up(self):
        self.channel.peer.link.allow_pickups(True)

    @critical
    def _learn_whether_peer_streams(self, bint peer_has_streams):
        self.channel.streaming_caller.on_handshake(peer_has_streams)

    @critical
    def _open_window(self):
        """The credit to offer in the handshake: bytes, messages, and bytes to keep in hand."""
        self.channel.receiver.window.close()
        return self.channel.receiver.window.open()

    def _accept_credit(self, uint64_t credit, uint32_t messages, uint64_t standing):
        """Take what the peer's `_open_window` gave. Call it once, just before `_attach`."""
        self.sender.accept_first_credit(credit, messages, standing)

    @critical
    def _attach(self, Link link not None):
        self.channel.attach(link)
        if self._unsupported is not None and self.mailbox is not None:
            self.mailbox.fail_receives(NotSupportedError(self._unsupported))

    def _call_internal(self, name, tuple arguments):
        return self.channel.caller.call(name, arguments, None, True)

    # Ending it.

    @critical
    def _refuse_operations(self, error):
        self.channel.refuse_operations(error)

    @critical
    def _stop_receiving(self, error, bint tell_peer):
        self.channel.stop_receiving(error, tell_peer)

    def _sends_left(self):
        """A request that is done when every send so far has left, or failed."""
        return self.sender.flushes.start(False)

    @critical
    def _purge(self, error):
        return self.channel.purge(error)

    @critical
    def _say_goodbye(self):
        self.sender.say_goodbye(self.channel.callee.unanswered == 0)

    @critical
    def _fail_everything(self, error):
        self.channel.fail_everything(error)

    def _log_uncollected_error(self):
        self.sender.flushes.log_unreported_error()


@critical
def retire_context(Context context not None, error, endpoints):
    """Close `context`, drop its messages from `endpoints`, and fail its receives with `error`."""
    if context.error is not None:
        return
    context.scheduler.reap()
    context.close(error)
    for endpoint in list(endpoints):
        (<EndpointBase?>endpoint).channel.receiver.leave_context(context)
    context.anyone.fail_receives(error)
