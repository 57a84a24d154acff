# Python's handle on the thread that answers `aiocomm status`.


def start_responding(int listener, answer):
    """Have `answer(descriptor)` called on a new thread for each connection of this user's."""
    cdef int error = aio_start_responding(listener, answer)
    if error:
        raise OSError(error, os.strerror(error))


def stop_responding():
    aio_stop_responding()
