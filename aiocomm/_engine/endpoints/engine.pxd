@cython.final
cdef class Engine(Scheduler):
    cdef readonly LinkSet links
    cdef ContextTable contexts
    cdef readonly Dispatcher dispatcher
    cdef readonly Budget budget

    cpdef Context open_context(self, dict ranks=*)
