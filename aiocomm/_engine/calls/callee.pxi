# The callee's side of a call. One that cannot run yet stays unread, so it holds the caller's
# credit: that is what pushes back.

current_caller = contextvars.ContextVar("aiocomm.caller")

cdef list CANCELLED_REPLY = ["CancelledError", "the handler was cancelled", ""]
cdef list MALFORMED_REPLY = ["ProtocolError", "the call is malformed", ""]

# The upper bounds of the histogram of a handler's times: 10 us, 25 us, 50 us and so on up to 100 s.
cdef uint64_t time_bounds[TIME_BUCKETS]


cdef void set_time_bounds() noexcept:
    cdef int index
    time_bounds[0], time_bounds[1] = 10 * MICROSECOND, 25 * MICROSECOND
    time_bounds[2], time_bounds[TIME_BUCKETS - 1] = 50 * MICROSECOND, UINT64_MAX
    for index in range(3, TIME_BUCKETS - 1):
        time_bounds[index] = 10 * time_bounds[index - 3]


set_time_bounds()


@cython.final
cdef class Handler:
    def __cinit__(self, str name, function, limit, bint is_serial=False,
                  CallAllowance allowance=None):
        self.name = name
        self.function = function
        self.context = contextvars.copy_context()
        self.limit = PY_SSIZE_T_MAX if limit is None else min(limit, PY_SSIZE_T_MAX)
        self.is_serial = is_serial
        self.allowance = allowance
        self.ready = Queue.__new__(Queue)

    cdef inline void count_call(self, uint64_t nanoseconds) noexcept:
        cdef int bucket = 0
        while nanoseconds > time_bounds[bucket]:
            bucket += 1
        self.times[bucket] += 1
        self.nanoseconds += nanoseconds

    cdef inline void count_error(self) noexcept:
        self.errors += 1

    def histogram(self):
        bounds = [time_bounds[index] / 1e9 for index in range(TIME_BUCKETS - 1)] + [math.inf]
        return {bound: self.times[index] for index, bound in enumerate(bounds)}

    cdef int start_calls(self) except -1:
        cdef CallQueue calls
        while self.running < self.limit:
            if self.allowance is not None:
                calls = self.next_within_allowance()
            else:
                calls = <CallQueue>self.ready.pop() if self.ready.size else None
            if calls is None:
                break
            if calls.waiting.size:  # or else they were withdrawn meanwhile
                (<Invocation>calls.waiting.pop()).start()
                calls.mark_if_ready()
        return 0

    cdef CallQueue next_within_allowance(self):
        cdef CallAllowance allowance = self.allowance
        cdef CallQueue calls
        if allowance.is_spent():
            if self.ready.size or allowance.behind_large_call.size:
                allowance.report_shortage()
            return None
        if allowance.behind_large_call.size and not allowance.has_large_call:
            return <CallQueue>allowance.behind_large_call.pop()
        while self.ready.size:
            calls = <CallQueue>self.ready.pop()
            if calls.waiting.size == 0:
                continue
            if allowance.admits((<Invocation>calls.waiting.first).message.size()):
                return calls
            allowance.behind_large_call.append(calls)
            allowance.report_shortage()
        return None


@cython.final
cdef class CallQueue(Entry):
    """One caller's calls to one handler. They start in order, and callers alternate."""

    cdef inline int mark_if_ready(self) except -1:
        if self.blocker is None and self.waiting.size and self.queue is None:
            self.handler.ready.append(self)
        return 0

    cdef int proceed_past(self, Invocation invocation) except -1:
        if self.blocker is invocation:
            self.blocker = None
        self.mark_if_ready()
        return self.handler.start_calls()


@cython.final
cdef class Dispatcher:
    """A worker's handlers and topics. Each `run_` function returns a task for an awaitable."""

    def __cinit__(self, Scheduler scheduler):
        self.scheduler = scheduler
        self.handlers = {}
        self.topics = {}
        self.unknown = Handler("", None, None)

    def register(self, Handler handler not None):
        code = code_of_name(handler.name)
        if code in self.handlers:
            other = (<Handler>self.handlers[code]).name
            raise ValueError(
                f"there is a handler named {other!r} already" if other == handler.name else
                f"the names {other!r} and {handler.name!r} have the same checksum; change one"
            )
        self.handlers[code] = handler

    def open_topic(self, str name not None, bint retains, max_item_bytes):
        return open_topic(self.scheduler, self.topics, name, retains, min(max_item_bytes, 1 << 60))

    def close_topics(self):
        for topic in list(self.topics.values()):
            topic.close()

    @critical
    def refuse_new_calls(self):
        """The worker is closing. A handler that started now could only be cut short."""
        self.scheduler.run_ready()  # those that have been read already
        self.is_closing = True

    def clear(self):
        self.handlers.clear()


@cython.final
cdef class Callee(Consumer):
    """Serves the calls of one peer."""

    def __cinit__(self, Dispatcher dispatcher, StreamTable streams):
        self.dispatcher = dispatcher
        self.streams = streams
        self.sender = streams.sender
        self.queues = {}
        self.invocations = {}

    cdef int on_queued(self, InboundMessage message) except -1:
        cdef Dispatcher dispatcher = self.dispatcher
        cdef Handler handler = <Handler>dispatcher.handlers.get(
            message.tag >> 32, dispatcher.unknown
        )
        cdef CallQueue calls = <CallQueue>self.queues.get(handler)
        if calls is None:
            calls = self.queues[handler] = CallQueue.__new__(CallQueue)
            calls.handler = handler
            calls.waiting = Queue.__new__(Queue)
        cdef Invocation invocation = Invocation.__new__(Invocation)
        invocation.scheduler = dispatcher.scheduler
        invocation.callee = self
        invocation.peer = self.sender.peer
        invocation.calls = calls
        invocation.message = message
        invocation.tag = message.tag
        if self.invocations.setdefault(message.tag, invocation) is not invocation:
            drop_message(message)
            raise self.sender.peer.protocol_error("two calls with one number")
        if handler.allowance is not None:
            message.demand_no_credit()
            if calls.waiting.size == 0:
                calls.leave()  # its place may be that of a large call, which was withdrawn
        calls.waiting.append(invocation)
        calls.mark_if_ready()
        return handler.start_calls()

    cdef int on_dropped(self, InboundMessage message) except -1:
        """An unread call is gone. Its arguments must not stay behind in its queue."""
        cdef Invocation invocation = <Invocation>self.invocations.get(message.tag)
        if invocation is not None and invocation.message is message:
            invocation.leave()
            del self.invocations[message.tag]
        return 0

    cdef inline bint can_reply(self) noexcept:
        return self.sender.error is None and not self.sender.peer.closed_here

    cdef inline Operation send_reply(self, list answer, uint64_t tag):
        return operation_behind(self.sender.send(CONTEXT_REPLIES, answer, tag, LOCAL))

    cdef int cancel(self, uint64_t tag) except -1:
        cdef Invocation invocation = <Invocation>self.invocations.get(tag)
        if invocation is None or invocation.is_unwanted:
            return 0
        invocation.is_unwanted = True
        if invocation.task is not None:
            invocation.cancel_task()
        elif invocation.message is not None:
            drop_message(invocation.message)
            if self.can_reply():
                self.send_reply(CANCELLED_REPLY, tag)
        return 0

    cdef int cancel_all(self) except -1:
        """The caller has failed, so nobody wants the results."""
        for tag in list(self.invocations):
            self.cancel(tag)
        return 0


@cython.final
cdef class Invocation(Operation):
    """One call: it waits in its queue, it is read, its handler runs, and its reply leaves."""

    cdef int start(self) except -1:
        cdef InboundMessage message = self.message
        cdef Receive receive = new_receive(mailbox_of(message), RETURN_DATA)
        self.message = None
        self.receive = receive
        receive.set_waiter(self)
        self.calls.handler.running += 1
        if self.calls.handler.allowance is not None:
            self.charge = self.calls.handler.allowance.take(message.size())
        if self.calls.handler.is_serial or (message.number and not message.is_whole()):
            self.calls.blocker = self
        if not receive.take(message):
            self.peer.link.fail(receive.outcome)
        return 0

    cdef int run(self) except -1:
        cdef Receive receive = self.receive
        if receive is None:
            return self.on_reply_done()
        self.receive = None
        try:
            return self.invoke(receive)
        finally:
            if self.calls.blocker is self and not self.calls.handler.is_serial:
                self.calls.proceed_past(self)

    cdef int invoke(self, Receive receive) except -1:
        if receive.state != FINISHED:
            return self.end()  # the call never arrived, so nobody waits for a reply
        try:
            call = receive.consume()
        except Exception as error:
            return self.reply_with_error(error, False)
        cdef Handler handler = self.calls.handler
        if self.is_unwanted:
            return self.reply(CANCELLED_REPLY)
        if (self.callee.dispatcher.is_closing or self.peer.closed_here) and not handler.is_serial:
            return self.reply(None)
        if type(call) is not list or len(<list>call) < 2:
            return self.reply(MALFORMED_REPLY)
        name = (<list>call)[0]
        cdef Terms terms = read_terms(<list>call) if type(name) is list else None
        if terms is not None and self.callee.streams.is_free_for_peer(terms.number):
            if not self.callee.can_reply():
                return self.end()  # its streams could never begin
            if terms.subscribes():
                self.note_run()
                return self.subscribe(terms)
            name = terms.name
        if type(name) is not str:
            return self.reply(MALFORMED_REPLY)
        if handler.function is None or name != handler.name:
            return self.reply(["LookupError", f"no handler is registered as {name[:200]!r}", ""])
        if terms is not None:
            self.open_streams(terms, <list>call)
        self.note_run()
        return self.run_handler(<list>call)

    cdef inline void note_run(self) noexcept:
        self.has_run = True
        self.callee.unanswered += 1

    cdef int run_handler(self, list call) except -1:
        cdef Handler handler = self.calls.handler
        self.is_running = True
        self.note_start()
        if trace_spans != NULL and not handler.is_serial:
            self.trace(SPAN_HANDLER, handler.name, self.peer.uid(), self.tag, 0)
        context = PyContext_Copy(handler.context)
        PyContext_Enter(context)
        try:
            PyContextVar_Set(current_caller, self.peer.endpoint)
            result = call_users(handler.function, call[2:], call[1] or {})
        except BaseException as error:
            self.reply_with_error(error, True)
            if isinstance(error, (KeyboardInterrupt, SystemExit)):
                raise
            return 0
        finally:
            PyContext_Exit(context)
        cdef Dispatcher dispatcher = self.callee.dispatcher
        if self.results is not None:
            task = dispatcher.run_async(pour_result(result, self.results), context)
            if isinstance(result, types.CoroutineType):
                task.add_done_callback(functools.partial(close_coroutine, result))
            return self.watch(task)
        if aio_is_awaitable(result):
            return self.watch(dispatcher.run_async(result, context))
        return self.reply_with_result(result)

    cdef int watch(self, task) except -1:
        self.task = task
        task.add_done_callback(self.on_task_done)
        if self.results is not None:
            self.results.set_task(task)
        return 0

    cdef int cancel_task(self) except -1:
        if self.results is not None:
            self.results.close()
        else:
            self.task.cancel()
        if self.upload is not None and self.scheduler.can_wake(self.task):
            # Later, so that a task which is running now sees its cancellation first.
            self.scheduler.loop.call_soon(self.close_streams)
        return 0

    cdef int open_streams(self, Terms terms, list call) except -1:
        cdef StreamTable streams = self.callee.streams
        if terms.kind == MANY_RESULTS:
            self.results = Spout.__new__(Spout)
            streams.open_outlet(self.results, terms.number, terms.window_items, terms.window_bytes)
        if terms.upload_place is not None:
            self.upload = streams.open_inlet(upload_of(terms.number), SHARE_OF_STREAM, False)
            self.upload.announce_window()
            if type(terms.upload_place) is int:
                call[2 + terms.upload_place] = reader_of(self.upload, False)
            else:
                call[1][terms.upload_place] = reader_of(self.upload, False)
        return 0

    cdef int subscribe(self, Terms terms) except -1:
        cdef Topic topic = <Topic>self.callee.dispatcher.topics.get(terms.name)
        if topic is None:
            return self.reply(["LookupError", f"no topic is open as {terms.name[:200]!r}", ""])
        cdef Subscriber subscriber = Subscriber.__new__(Subscriber)
        self.results = subscriber
        self.callee.streams.open_outlet(
            subscriber, terms.number, terms.window_items, terms.window_bytes
        )
        self.watch(self.callee.dispatcher.run_subscription(request_of(subscriber)))
        return topic.publisher.add(subscriber, terms.kind == SKIP_WHEN_SLOW)

    @critical
    def close_streams(self):
        if self.scheduler.forked:
            return
        if self.results is not None:
            self.results.close()
        if self.upload is not None and self.upload.is_open:
            # Whoever still reads it must not take a part of the items for all of them.
            self.upload.shut(StateError("the call that these items were for has ended"))

    @critical
    def on_task_done(self, task):
        self.task = None
        if self.scheduler.forked:
            return
        if task.cancelled():
            self.reply(CANCELLED_REPLY)
        elif task.exception() is not None:
            self.reply_with_error(task.exception(), True)
        else:
            self.reply_with_result(task.result())

    cdef int reply_with_result(self, result) except -1:
        self.sends_result = True
        self.result = result
        return self.reply([result])

    cdef int reply_with_error(self, error, bint with_traceback) except -1:
        cdef Py_ssize_t room = min(self.callee.sender.max_message_bytes, <uint64_t>MiB) // 16
        if self.started:
            self.calls.handler.count_error()
            self.end_trace(FAILED)
        if self.is_unwanted or not self.callee.can_reply():
            log.warning(
                "the handler %r raised, and %s no longer waits to hear of it",
                self.calls.handler.name, self.peer.name, exc_info=error,
            )
        summary = traceback.TracebackException.from_exception(error)
        trace = "".join(summary.format()) if with_traceback else ""
        self.sends_result = False
        return self.reply([type(error).__qualname__[:room], str(summary)[:room], trace[-room:]])

    cdef int reply(self, list answer) except -1:
        """`[result]`, an exception's `[type, text, traceback]`, or None for a refusal."""
        if self.is_running:
            self.is_running = False
            self.calls.handler.count_call(self.scheduler.recent_time() - self.started)
            self.end_trace(CANCELLED if answer is CANCELLED_REPLY else FINISHED)
        if self.results is not None or self.upload is not None:
            self.close_streams()
        if not self.callee.can_reply():
            return self.end()
        try:
            self.send = self.callee.send_reply(answer, self.tag)
        except Exception as error:
            locate_in_call(error)
            return self.on_reply_failed(error)
        if self.send is None or self.send.state != PENDING:
            return self.on_reply_done()
        self.send.set_waiter(self)
        return self.calls.handler.start_calls() if self.return_charge() else 0

    cdef int on_reply_done(self) except -1:
        cdef Operation send = self.send
        self.send = None
        if send is None or send.state == FINISHED:
            self.callee.unanswered -= self.has_run
        elif send.state == FAILED and self.callee.can_reply():
            return self.on_reply_failed(send.outcome)
        return self.end()

    cdef int on_reply_failed(self, error) except -1:
        if self.sends_result:
            return self.reply_with_error(error, False)
        self.peer.link.fail(error)  # the caller must not be left waiting
        return self.end()

    cdef inline int return_charge(self) except -1:
        """Returns whether it had one."""
        if self.charge == 0:
            return False
        self.calls.handler.allowance.give_back(self.charge)
        self.charge = 0
        return True

    cdef int end(self) except -1:
        self.return_charge()
        if self.result is not None:
            drop_after_section(self.result)
            self.result = None
        del self.callee.invocations[self.tag]
        self.calls.handler.running -= 1
        return self.calls.proceed_past(self)


def close_coroutine(coroutine, task):
    """A task that is cancelled before it starts never awaits `coroutine`, which would warn."""
    coroutine.close()


cdef inline object call_users(function, list arguments, keywords):
    """A handler may take long, so signals must reach it. No change of state is half done here."""
    cdef aio_suspension suspension = suspend_sections()
    try:
        return function(*arguments, **keywords)
    finally:
        resume_sections(suspension)
