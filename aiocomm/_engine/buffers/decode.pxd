@cython.final
cdef class Decoder(Unpacker):
    cdef Block body
    cdef int codec
    cdef dict attachments
    cdef size_t bytes_end  # pieces that overlapped could ask for many times the message's size

    cdef object rare_kind(self, name)


cdef object decode(uint16_t format, uint8_t flags, bytes meta, Block body, int codec,
                   dict attachments=*)
