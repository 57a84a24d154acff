# Memory in which socket links stage the frames that they send and receive.


@cython.final
cdef class FramePool:
    """Page-aligned frames, lent to a socket only while it has part of a frame in hand."""

    def __cinit__(self, size_t segment_size, bint huge):
        cdef size_t payload_size = max(segment_size, <size_t>(64 * KiB))
        self.frame_size = round_up(MAX_OPENING + sizeof(Header) + payload_size, PAGE)
        self.slab_size = round_up(self.frame_size, HUGE_PAGE)
        self.huge = huge
        self.slabs = []

    def __dealloc__(self):
        if self.slabs is not None:
            self.release()

    cdef char* take(self) except NULL:
        cdef char* frame
        cdef size_t index
        if self.spare == NULL:
            frame = map_private(self.slab_size, self.huge)
            self.slabs.append(<size_t>frame)
            for index in range(self.slab_size // self.frame_size):
                self.give_back(frame + index * self.frame_size)
        frame = self.spare
        self.spare = (<char**>frame)[0]
        return frame

    cdef inline void give_back(self, char* frame) noexcept:
        (<char**>frame)[0] = self.spare
        self.spare = frame

    cdef int release(self) except -1:
        self.spare = NULL
        while self.slabs:
            unmap_pages(<char*><size_t>self.slabs.pop(), self.slab_size)
        return 0
