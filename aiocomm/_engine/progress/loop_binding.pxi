# Ties an engine to one event loop and to the thread that runs it. Only that thread touches the
# engine, so calls from other threads are passed to it.

cdef double LOOP_CHECK_INTERVAL = 0.5


cdef class LoopBinding:
    cdef int bind(self, options) except -1:
        self.loop = asyncio.get_running_loop()
        self.options = options
        self.codec = codec_of(options)
        self.thread = thread_id()
        return 0

    def disown(self):
        """Refuse everything from now on: this is a forked child, with its parent's links."""
        self.forked = True
        self.thread = 0

    def move_to_this_thread(self):
        """For threads that share the running of the engine and its loop, under a lock."""
        self.check_usable()
        self.thread = thread_id()

    cdef inline bint on_thread(self) noexcept:
        """Whether the caller may touch the engine. A finalizer amid a section may not."""
        return self.thread == thread_id() and self.thread != interrupted_thread

    def is_on_thread(self):
        return self.on_thread()

    cpdef check_usable(self):
        if self.forked:
            raise StateError("this worker belongs to the parent process; make a new one after fork")
        if self.loop is None:
            raise StateError("the worker has not started; use `async with` or `await start()`")
        if interrupted_thread == thread_id():
            raise StateError(
                "the garbage collector has interrupted aiocomm; from a finalizer, make this call "
                "through loop.call_soon_threadsafe"
            )

    cdef int check_other_thread(self) except -1:
        self.check_usable()
        if self.options.thread_mode == "single":
            raise StateError(
                'this worker belongs to another thread; create it with thread_mode="multi"'
            )
        return 0

    cpdef check_loop(self):
        """Raise unless the caller runs on this engine's loop."""
        self.check_usable()
        try:
            running_loop = asyncio.get_running_loop()
        except RuntimeError:
            running_loop = None
        if running_loop is not self.loop and not self.has_left_loop:
            raise StateError("this worker belongs to another event loop, the one it was started on")

    cdef inline bint can_wake(self, future) except -1:
        """Completing an asyncio future raises once its loop is closed."""
        return not (self.has_left_loop and self.loop.is_closed() and asyncio.isfuture(future))

    cpdef bint call_from_finalizer(self, callback) except -1:
        """Have the loop call it soon. This is safe at any point, and on any thread.

        Returns false if the loop is closed, which ends the worker anyway.
        """
        try:
            self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True

    cpdef call_on_thread(self, function, tuple arguments=(), dict keywords=None):
        """From another thread, run `function` on the loop and wait for its result."""
        self.check_other_thread()
        future = concurrent.futures.Future()
        call = with_these_streams(functools.partial(function, *arguments, **(keywords or {})))
        try:
            self.loop.call_soon_threadsafe(run_into_future, future, call)
        except RuntimeError:
            raise StateError("the worker's event loop is closed") from None
        self.block_on(future, None)
        return future.result()

    cdef int block_on(self, future, timeout) except -1:
        """Block until `future` is done or `timeout` has passed. Raise if the loop stops."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0, min(deadline - time.monotonic(), LOOP_CHECK_INTERVAL))
            if concurrent.futures.wait([future], left).done or time.monotonic() >= deadline:
                return 0
            if not self.loop.is_running() and future.cancel():
                raise StateError("the worker's event loop is not running")


def run_into_future(future, function):
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
