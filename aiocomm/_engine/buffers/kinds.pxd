# The bits of a *codec*, which is what a worker's options say about encoding and decoding.
cdef enum:
    PICKLES = 1
    TRUSTS_PEER = 2  # enough to unpickle its data
    GIVES_TENSORS = 4

cdef dict kind_of_name

cdef int codec_of(options) except -1
cdef object kind_of(data)
cdef object acquire_to_send(data, aio_span* span, Layout* layout, int codec)
cdef object plain_key(key, int depth)
cdef int deeper(int depth) except -1
