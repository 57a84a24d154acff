# The thread of responder.c.

cdef extern from *:
    """
    int aio_start_responding(int socket, PyObject *function);
    void aio_stop_responding(void);
    """
    int aio_start_responding(int socket, object function)
    void aio_stop_responding()
