# Calls from other threads. They run on the loop's thread, which alone touches the engine.

cdef double LOOP_CHECK_INTERVAL = 0.5


cdef int wait_for_loop(Engine engine, future, timeout) except -1:
    """Block until `future` is done or `timeout` has passed, but not on a loop that has ended."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left = max(0, min(deadline - time.monotonic(), LOOP_CHECK_INTERVAL))
        if concurrent.futures.wait([future], left).done or time.monotonic() >= deadline:
            return 0
        if not engine.loop.is_running() and future.cancel():
            raise StateError("the worker's event loop is not running")


def run_into_future(future, function):
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


cdef object call_on_loop(Engine engine, function):
    future = concurrent.futures.Future()
    try:
        engine.loop.call_soon_threadsafe(run_into_future, future, function)
    except RuntimeError:
        raise StateError("the worker's event loop is closed") from None
    wait_for_loop(engine, future, None)
    return future.result()


def watch_request(Request request):
    cdef Operation operation = request.operation
    future = concurrent.futures.Future()
    request.notice()
    if request.done() or request.released:
        future.set_result(None)
    elif operation.waiter is not None and not operation.waiter.done():
        raise StateError("the request already has an awaiter")
    else:
        operation.waiter = future
    return future


def unwatch_request(Request request, future):
    future.cancel()
    if not request.done():
        request.noticed = False
        request.engine.unnoticed_requests += 1


cdef object result_on_other_thread(Request request, timeout):
    cdef Engine engine = request.engine
    engine.check_other_thread()
    if request.operation is None:
        return request.claim()
    if not request.done():
        future = engine.call_on_thread(watch_request, (request,))
        try:
            wait_for_loop(engine, future, timeout)
        finally:
            if not future.done():  # also after a KeyboardInterrupt
                engine.call_on_thread(unwatch_request, (request, future))
        if future.cancelled() and not request.done():
            raise TimeoutError(f"the request was not done after {timeout} s; it goes on")
    return engine.call_on_thread(request.result)
