@cython.final
cdef class Pause(Operation):
    cdef Spout spout


@cython.final
cdef class Spout(Outlet):
    cdef Pace pace
    cdef Pause pause

    cdef Request pour_one(self, data)
    cdef Request wait_for_room(self)
