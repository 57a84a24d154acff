# The callee's side of a call. One that cannot run yet stays unread, so it holds the caller's
# credit: that is what pushes back.

current_caller = contextvars.ContextVar("aiocomm.caller")

cdef list CANCELLED_REPLY = ["CancelledError", "the handler was cancelled", ""]


@cython.final
cdef class Handler:
    def __cinit__(self, str name, function, limit, bint is_serial=False):
        self.name = name
        self.function = function
        self.context = contextvars.copy_context()
        self.limit = PY_SSIZE_T_MAX if limit is None else min(limit, PY_SSIZE_T_MAX)
        self.is_serial = is_serial
        self.ready = Queue.__new__(Queue)

    cdef int start_calls(self) except -1:
        cdef CallQueue calls
        while self.running < self.limit and self.ready.size:
            calls = <CallQueue>self.ready.pop()
            if calls.waiting.size:  # or else they were withdrawn meanwhile
                (<Invocation>calls.waiting.pop()).start()
                calls.mark_if_ready()
        return 0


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
    """A worker's handlers. `run_async(awaitable, context)` returns a task for one."""

    def __cinit__(self, Scheduler scheduler):
        self.scheduler = scheduler
        self.handlers = {}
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

    def __cinit__(self, Dispatcher dispatcher, Sender sender):
        self.dispatcher = dispatcher
        self.sender = sender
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
            invocation.task.cancel()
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
        if self.callee.dispatcher.is_closing and not handler.is_serial:
            return self.reply(None)
        if type(call) is not list or len(<list>call) < 2 or type((<list>call)[0]) is not str:
            return self.reply(["ProtocolError", "the call is malformed", ""])
        name = (<list>call)[0]
        if handler.function is None or name != handler.name:
            return self.reply(["LookupError", f"no handler is registered as {name[:200]!r}", ""])
        context = PyContext_Copy(handler.context)
        PyContext_Enter(context)
        try:
            PyContextVar_Set(current_caller, self.peer.endpoint)
            result = call_users(handler.function, (<list>call)[2:], (<list>call)[1] or {})
        except BaseException as error:
            self.reply_with_error(error, True)
            if isinstance(error, (KeyboardInterrupt, SystemExit)):
                raise
            return 0
        finally:
            PyContext_Exit(context)
        if not aio_is_awaitable(result):
            return self.reply_with_result(result)
        self.task = self.callee.dispatcher.run_async(result, context)
        self.task.add_done_callback(self.on_task_done)
        return 0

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
        return self.reply([result])

    cdef int reply_with_error(self, error, bint with_traceback) except -1:
        cdef Py_ssize_t room = min(self.callee.sender.max_message_bytes, <uint64_t>MiB) // 16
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
        return 0

    cdef int on_reply_done(self) except -1:
        cdef Operation send = self.send
        self.send = None
        if send is not None and send.state == FAILED and self.callee.can_reply():
            return self.on_reply_failed(send.outcome)
        return self.end()

    cdef int on_reply_failed(self, error) except -1:
        if self.sends_result:
            return self.reply_with_error(error, False)
        self.peer.link.fail(error)  # the caller must not be left waiting
        return self.end()

    cdef int end(self) except -1:
        del self.callee.invocations[self.tag]
        self.calls.handler.running -= 1
        return self.calls.proceed_past(self)


cdef inline object call_users(function, list arguments, keywords):
    """A handler may take long, so signals must reach it. No change of state is half done here."""
    cdef aio_suspension suspension = suspend_sections()
    try:
        return function(*arguments, **keywords)
    finally:
        resume_sections(suspension)
