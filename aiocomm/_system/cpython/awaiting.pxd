# The protocol between awaitables and asyncio's tasks, below what Python documents.

from cpython.object cimport PyTypeObject


cdef extern from "aiocomm/_system/cpython/awaiting.h":
    ctypedef object (*aio_step_fn)(object awaitable, bint has_one_holder, int* finished)
    void aio_install_await(PyTypeObject* kind, aio_step_fn step)
    bint aio_is_awaitable(object value)
    bint aio_is_async_iterable(object value)
    bint aio_is_task_wakeup(object callback, object task_type)


cdef inline int accept_yielded(future) except -1:
    """Awaiting a future marks it, and whoever steps the coroutine clears the mark."""
    future._asyncio_future_blocking = False
    return 0
