# The callee's side of a call. One that cannot run yet stays unread, so it holds the caller's
# credit: that is what pushes back.

current_caller = contextvars.ContextVar("aiocomm.caller")

cdef list CANCELLED_REPLY = ["CancelledError", "the handler was cancelled", ""]


@cython.final
cdef class Handler:
    cdef readonly str name
    cdef object function
    cdef object context  # the context variables at registration
    cdef Py_ssize_t limit, running
    cdef bint is_serial  # a caller's next call waits until this one's reply has left
    cdef Queue lines  # those with a call that may start

    def __cinit__(self, str name, function, limit, bint is_serial=False):
        self.name = name
        self.function = function
        self.context = contextvars.copy_context()
        self.limit = PY_SSIZE_T_MAX if limit is None else min(limit, PY_SSIZE_T_MAX)
        self.is_serial = is_serial
        self.lines = Queue.__new__(Queue)

    cdef int start_calls(self) except -1:
        cdef Line line
        cdef Arrival arrival
        while self.running < self.limit and self.lines.size:
            line = <Line>self.lines.pop()
            while line.arrivals and not line.is_busy:
                arrival = <Arrival>line.arrivals.popleft()
                if arrival.queue is not None:  # or else it was aborted while it waited
                    start_invocation(line, arrival)
        return 0


@cython.final
cdef class Line(Entry):
    """One caller's calls to one handler. They are read one at a time, so they start in order."""

    cdef Handler handler
    cdef object arrivals
    cdef bint is_busy

    cdef int proceed(self) except -1:
        if not self.is_busy and self.arrivals and self.queue is None:
            self.handler.lines.append(self)
        return self.handler.start_calls()


@cython.final
cdef class Dispatcher:
    """A worker's handlers. `run_async(awaitable, context)` returns a task for one."""

    cdef dict handlers
    cdef Handler unknown, canceller
    cdef public object run_async

    def __cinit__(self):
        self.handlers = {}
        self.unknown = Handler("", None, None)
        self.canceller = Handler("", None, None)

    def register(self, Handler handler not None):
        code = code_of_name(handler.name)
        if code in self.handlers:
            other = (<Handler>self.handlers[code]).name
            raise ValueError(
                f"there is a handler named {other!r} already" if other == handler.name else
                f"the names {other!r} and {handler.name!r} have the same checksum; change one"
            )
        self.handlers[code] = handler

    def clear(self):
        self.handlers.clear()

    cdef int on_arrival(self, Arrival arrival) except -1:
        cdef Channel channel = arrival.mailbox.channel
        cdef Handler handler = self.canceller
        if arrival.tag != CANCELLATION:
            handler = <Handler>self.handlers.get(arrival.tag >> 32, self.unknown)
        cdef Line line = <Line>channel.call_lines.get(handler)
        if line is None:
            line = channel.call_lines[handler] = Line.__new__(Line)
            line.handler = handler
            line.arrivals = collections.deque()
        line.arrivals.append(arrival)
        return line.proceed()


@cython.final
cdef class Invocation(Operation):
    """One call: it is read, its handler runs, and its reply leaves."""

    cdef Channel channel
    cdef Dispatcher dispatcher
    cdef Line line
    cdef Receive receive
    cdef object task
    cdef bint is_unwanted

    cdef int run(self) except -1:
        cdef Receive receive = self.receive
        if receive is None:
            return self.end()
        self.receive = None
        try:
            return self.invoke(receive)
        finally:
            if not self.line.handler.is_serial:
                self.line.is_busy = False
                self.line.proceed()

    cdef int invoke(self, Receive receive) except -1:
        if receive.state != FINISHED:
            return self.end()  # the call never arrived, so nobody waits for a reply
        try:
            call = receive.consume()
        except Exception as error:
            return self.reply_with_error(error, False)
        cdef Handler handler = self.line.handler
        if handler is self.dispatcher.canceller:
            if type(call) is int and 0 <= call <= UINT64_MAX:
                cancel_call(self.channel, call)
            return self.end()
        if self.is_unwanted:
            return self.reply(CANCELLED_REPLY)
        if type(call) is not list or len(<list>call) < 2 or type((<list>call)[0]) is not str:
            return self.reply(["ProtocolError", "the call is malformed", ""])
        name = (<list>call)[0]
        if handler.function is None or name != handler.name:
            return self.reply(["LookupError", f"no handler is registered as {name[:200]!r}", ""])
        context = PyContext_Copy(handler.context)
        PyContext_Enter(context)
        try:
            PyContextVar_Set(current_caller, self.channel.endpoint)
            result = handler.function(*(<list>call)[2:], **((<list>call)[1] or {}))
        except (Exception, asyncio.CancelledError) as error:
            return self.reply_with_error(error, True)
        finally:
            PyContext_Exit(context)
        if not aio_is_awaitable(result):
            return self.reply([result])
        self.task = self.dispatcher.run_async(result, context)
        self.task.add_done_callback(self.on_task_done)
        return 0

    def on_task_done(self, task):
        self.task = None
        if self.engine.forked:
            return
        if task.cancelled():
            self.reply(CANCELLED_REPLY)
        elif task.exception() is not None:
            self.reply_with_error(task.exception(), True)
        else:
            self.reply([task.result()])

    cdef int reply_with_error(self, error, bint with_traceback) except -1:
        cdef size_t room = min(self.channel.max_message_bytes, <uint64_t>MiB) // 16
        text, trace = describe_exception(error, with_traceback)
        return self.reply([type(error).__qualname__[:room], text[:room], trace[len(trace) - min(room, len(trace)):]])

    cdef int reply(self, list answer) except -1:
        cdef Operation send = None
        if self.tag != CANCELLATION and self.channel.send_error is None and not self.channel.closed_here:
            try:
                send = send_quietly(self.channel, CONTEXT_REPLIES, answer, self.tag)
            except Exception as error:
                if len(answer) == 1:
                    return self.reply_with_error(error, False)
                self.channel.link.fail(error)  # the caller must not be left waiting
        if send is None:
            return self.end()
        send.waiter = self
        return 0

    cdef int end(self) except -1:
        self.channel.invocations.pop(self.tag, None)
        self.line.handler.running -= 1
        if self.line.handler.is_serial:
            self.line.is_busy = False
        return self.line.proceed()


cdef tuple describe_exception(error, bint with_traceback):
    summary = traceback.TracebackException.from_exception(error)
    return str(summary), "".join(summary.format()) if with_traceback else ""


cdef int start_invocation(Line line, Arrival arrival) except -1:
    cdef Invocation invocation = Invocation.__new__(Invocation)
    cdef Receive receive = Receive.__new__(Receive)
    cdef Channel channel = arrival.mailbox.channel
    invocation.engine = receive.engine = channel.engine
    invocation.channel = channel
    invocation.dispatcher = arrival.mailbox.context.dispatcher
    invocation.line = line
    invocation.tag = arrival.tag
    invocation.receive = receive
    receive.mailbox = arrival.mailbox
    receive.style = RETURN_DATA
    receive.waiter = invocation
    channel.invocations[arrival.tag] = invocation
    line.is_busy = True
    line.handler.running += 1
    if not receive.take(arrival):
        channel.link.fail(receive.outcome)
    return 0


cdef int cancel_call(Channel channel, uint64_t tag) except -1:
    cdef Invocation invocation = <Invocation>channel.invocations.get(tag)
    cdef Arrival waiting
    if invocation is not None:
        invocation.is_unwanted = True
        if invocation.task is not None:
            invocation.task.cancel()
        return 0
    waiting = channel.mailbox_for(CONTEXT_CALLS).find(tag, UINT64_MAX)
    if waiting is not None and waiting.is_whole():
        waiting.drop()
        if channel.send_error is None:
            send_quietly(channel, CONTEXT_REPLIES, CANCELLED_REPLY, tag)
    return 0


cdef int cancel_all_calls(Channel channel) except -1:
    """The caller has failed, so nobody wants the results."""
    cdef Mailbox mailbox = <Mailbox>channel.mailboxes.get(CONTEXT_CALLS)
    for tag in list(channel.invocations):
        cancel_call(channel, tag)
    return 0 if mailbox is None else drop_arrivals(channel, mailbox, True)
